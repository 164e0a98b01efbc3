from soak import soak
from soak_data import KINDS


def test_a_short_chaos_run_delivers_exact_epochs(tmp_path):
    counts = soak(tmp_path, seconds=20, seed=1)
    assert (
        counts["kills"] >= 1 and counts["cache page"] >= 1 and counts["store flip"] + counts["store cut"] >= 1
    )
    assert all(counts[f"steps of {kind}"] for kind in KINDS)
    assert any(name.startswith("writers") for name in counts)
