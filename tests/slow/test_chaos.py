from tests.support import chaos


def test_batches_are_the_same_through_every_kind_of_fault(tmp_path):
    report = chaos.run(faults=len(chaos.WEIGHTS), seed=0, folder=tmp_path)
    assert set(report.faults) == set(chaos.WEIGHTS)
    assert report.redone
    assert min(report.compared.values()) >= 40
    assert report.differences == 0
