"""Text in, blocks of token ids out. The command line is this package's only public interface."""

__all__: list[str] = []
