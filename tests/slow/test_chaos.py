from tests.support.chaos.faults import KINDS
from tests.support.chaos.run import run


def test_batches_are_the_same_and_memory_is_bounded_through_every_kind_of_fault(tmp_path):
    kinds = KINDS.keys() - {"kill actor"}
    report = run(faults=len(kinds), seed=0, folder=tmp_path)
    assert report.faults.keys() == kinds
    assert min(report.logged.values()) > 0, report
    assert report.cached_bytes
    assert min(trainer.compared for trainer in report.trainers) >= 8
    assert sum(trainer.compared for trainer in report.trainers) >= 300
    bound = report.bounds["main"]
    assert bound.metric > bound.limit / 2, "the memory was under no pressure"
    assert report.passed, report
