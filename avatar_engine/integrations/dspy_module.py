"""An optimized actor as a DSPy module."""

from functools import cache
from os import PathLike
from typing import Any, Unpack

from avatar_engine.api import LoadOptions, load_actor
from avatar_engine.core.errors import InputError
from avatar_engine.models.dspy_lm import import_dspy
from avatar_engine.runs.loaded import LoadedActor


def dspy_module(
    actor: LoadedActor | str | PathLike[str], *, k: int = 5, **settings: Unpack[LoadOptions]
) -> Any:
    """A `dspy.Module` that answers with an actor, or with that of a run or a bundle.

    Its prediction has `answer`, the best `k` nodes as `ids` and `passages`, and the `trajectory`.
    It has no parameters, so DSPy's optimizers leave it as it is. `settings` go to `load_actor`.
    """
    if settings and isinstance(actor, LoadedActor):
        raise InputError(f"this actor is loaded already. Give {', '.join(settings)} to load_actor.")
    loaded = actor if isinstance(actor, LoadedActor) else load_actor(actor, **settings)

    def answer(*given: str, **named: str) -> dict[str, Any]:
        inputs = {name: named.pop(name) for name in loaded.inputs if name in named}
        if len(queries := [*given, *named.values()]) > 1:
            further = f", and {', '.join(loaded.inputs)}" * bool(loaded.inputs)
            raise InputError(f"this module takes one query, under any name{further}.")
        done = loaded.ask(*queries, k=k, inputs=inputs)
        nodes = [kb.nodes[kb.nodes.position(n)] for n in done.ids] if (kb := loaded.kb) else []
        passages = [": ".join(filter(None, [node.name, node.text])) for node in nodes]
        return {"answer": done.answer, "ids": [*done.ids], "passages": passages, "trajectory": done}

    return _module_class()(answer)


@cache
def _module_class() -> Any:
    dspy = import_dspy("dspy_module")

    class AvatarActor(dspy.Module):  # type: ignore[misc, name-defined]
        """It holds a function, which DSPy's copies of a program share."""

        def __init__(self, answer: Any) -> None:
            super().__init__()
            self._answer = answer

        def forward(self, *given: str, **named: str) -> Any:
            return dspy.Prediction(**self._answer(*given, **named))

    return AvatarActor
