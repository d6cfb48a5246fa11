from types import SimpleNamespace

import pytest

from selfcorrect.engine.builtin.threads import Threads


@pytest.mark.parametrize(("cores", "others"), [(2, 1), (8, 4), (8, 0)])
def test_threads_give_way_to_another_program_and_come_back_when_it_ends(cores, others, monkeypatch):
    state = SimpleNamespace(count=cores, now=0, waited=0)
    monkeypatch.setattr("torch.get_num_threads", lambda: state.count)
    monkeypatch.setattr("torch.set_num_threads", lambda count: setattr(state, "count", count))
    threads = Threads(cores, lambda: state.now, lambda: state.waited)

    def counts_beside(busy, steps):
        for _ in range(steps):
            state.now += 0.05
            state.waited += 0.05 * state.count * max(0, 1 - cores / (state.count + busy))
            threads.adjust()
            yield state.count

    crowded = list(counts_beside(others, 2000))
    assert crowded.count(cores - others) > 0.85 * len(crowded)
    assert list(counts_beside(0, 400))[-20:] == [cores] * 20
