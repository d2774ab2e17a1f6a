"""The `roberta-repro` command. The command line is this package's only public interface."""

__all__: list[str] = []
