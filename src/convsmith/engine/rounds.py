"""A run's passes through the stages."""

from dataclasses import dataclass, replace

from convsmith.store import Store


@dataclass(frozen=True)
class Round:
    """One pass through the stages. The first is the search, and each extension or export adds one."""

    number: int
    start: float  # on the run's clock
    budget: float | None
    trials: int | None

    def fact(self, name: str) -> str:
        """The store's name for something about this round."""
        return f"round {self.number}: {name}"

    @property
    def end(self) -> float | None:
        return None if self.budget is None else self.start + self.budget


def next_round(store: Store) -> int:
    store.set(last_round=(number := store.get("last_round", 0) + 1))
    return int(number)


def extend(store: Store, budget: float | None, trials: int | None) -> None:
    """Lengthen the open round if it is still searching. Otherwise queue another."""
    if not budget and not trials:
        return
    rounds = [Round(**record) for record in store.get("rounds")]
    last = rounds[-1] if rounds else None
    if last and not store.get(last.fact("finish")) and (last.budget or not budget) and (last.trials or not trials):
        longer = replace(
            last, budget=last.budget and last.budget + (budget or 0), trials=last.trials and last.trials + (trials or 0)
        )
        store.set(
            rounds=list(map(vars, [*rounds[:-1], longer])), **{last.fact("find"): False, last.fact("tune"): False}
        )
    else:
        following = Round(next_round(store), store.get("clock", 0.0), budget, trials)
        store.set(rounds=list(map(vars, [*rounds, following])), finished=False)
