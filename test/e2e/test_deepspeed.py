"""Real DeepSpeed beside dstrain, from one config file, on two CPU ranks. The script has more cases."""

import sys


def test_stage_3_and_one_cycle_give_the_losses_rates_norms_and_weights_of_deepspeed(dstrain, repo):
    script = repo / "scripts" / "reference" / "deepspeed_parity.py"
    command = [sys.executable, script, "--dstrain", dstrain.binary, "--cases", "stage-3", "one-cycle"]
    result = dstrain.finish(dstrain.start(command))
    assert result.status == 0, result.stdout + result.stderr
    rows = result.stdout.splitlines()[2:]
    assert len(rows) == 2
    for row in rows:
        loss, rate, norm, weights = map(float, row.strip("|").split("|")[2:])
        assert max(loss, norm) < 1e-5, row
        assert max(rate, weights) < 1e-6, row
