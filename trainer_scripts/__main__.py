"""`python -m trainer_scripts`, which is the form that `torchrun` and `accelerate launch` take."""

from .cli import main

if __name__ == "__main__":
    main()
