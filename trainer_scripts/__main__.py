"""`python -m trainer_scripts`, which is the form that `torchrun` and `accelerate launch` take."""

from .cli import program

if __name__ == "__main__":
    program()
