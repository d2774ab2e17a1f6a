"""The hidden states and attention maps that a caller asked for."""

from collections.abc import Iterable

from torch import Tensor

from .padding import Selection

# All states or none, or the indices of some.
Wanted = bool | int | Iterable[int] | None


class Records:
    """It is no list or dataclass, because Accelerate and FSDP would hand each layer a copy of those."""

    def __init__(self, tokens: Selection, layers: int, states: Wanted, maps: bool) -> None:
        self.tokens = tokens
        self.states: list[Tensor | None] | None = [] if states else None
        self.maps: list[Tensor] | None = [] if maps else None
        self._depths: list[int] | None = None
        if states and not isinstance(states, bool):
            indices = [states] if isinstance(states, int) else states
            self._depths = [index + layers + 1 if index < 0 else index for index in indices]

    def keep_state(self, hidden: Tensor) -> Tensor:
        """Returns what the next layer has to read, so that the state that was kept gets its gradient."""
        if self.states is None:
            return hidden
        state = self.tokens.scatter(hidden) if self._wants_next() else None
        self.states.append(state)
        return self.tokens.gather(state) if state is not None and state.requires_grad else hidden

    def all_states(self, last: Tensor) -> tuple[Tensor | None, ...] | None:
        return None if self.states is None else (*self.states, last if self._wants_next() else None)

    def _wants_next(self) -> bool:
        return self._depths is None or len(self.states or ()) in self._depths
