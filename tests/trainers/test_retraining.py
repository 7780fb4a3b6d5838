import shutil
import signal
import time
from functools import partial

import faults
import pytest
import torch
import torch.nn.functional as F
from numerics import assert_close

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.results.checkpoints import write_checkpoint
from wmcg_nnunet.results.models import TrainedModel
from wmcg_nnunet.results.training_time import list_training_runs

EXTENDED = "nnUNetTrainerWMCG_S_BasesExt"


def test_extension_starts_from_the_sources_output_with_a_fresh_schedule(workspace, trained):
    """The source is given by `retrain_from`, and its bases were sampled with another seed."""
    source = trained.model("learned")
    workspace.configure(
        "more", base_channels=4, seed=8, retrain_from=str(source), retrain_num_epochs=7, retrain_initial_lr=1e-4
    )
    trainer = workspace.trainer("more", 1, EXTENDED)
    trainer.initialize()
    x = torch.randn(1, 1, 12, 24, 28)
    assert_close(trainer.network(x)[0], TrainedModel(source, [1]).networks[0](x), 1e-5)
    assert trainer.network.downs[0].conv1.num_bases == 125
    assert (trainer.current_epoch, trainer.num_epochs, trainer.optimizer.param_groups[0]["lr"]) == (0, 7, 1e-4)
    assert not trainer.optimizer.state


def test_resuming_and_predicting_need_no_source(workspace, tmp_path):
    assert "is missing" in workspace.train(trainer=EXTENDED, status=1)
    stop = {"prepare": partial(faults.send_signal_at_step, signal.SIGTERM, 1), "status": 143}
    workspace.train(**stop)
    assert "is unfinished" in workspace.train(trainer=EXTENDED, status=1)
    # The interrupted epoch's recorded time is counted in full, and the time since the interruption is not.
    interrupted = workspace.checkpoint("latest")
    assert interrupted["wmcg"]["epoch_seconds"] > 0
    interrupted["wmcg"]["epoch_seconds"] = 10_000.0
    write_checkpoint(workspace.find_checkpoint("latest"), interrupted)
    resume_time = time.time()
    workspace.train()
    (source_run,) = list_training_runs(workspace.checkpoint())
    assert 0 < source_run.seconds - 10_000 < time.time() - resume_time
    workspace.train(trainer=EXTENDED, **stop)
    shutil.rmtree(workspace.model())
    workspace.train(trainer=EXTENDED)
    assert list_training_runs(workspace.checkpoint(trainer=EXTENDED))[1:] == [source_run]
    workspace.predict(tmp_path / "out", trainer=EXTENDED)
    assert workspace.checkpoint(trainer=EXTENDED)["network_weights"]["downs.0.conv1.weight"][..., 27:].abs().min() > 0


@pytest.mark.parametrize(
    ("directory", "channels", "message"),
    [("fold_1", 4, "trained on 2 of this fold's validation cases"), ("", 2, "does not fit")],
)
def test_a_leaking_or_incompatible_source_is_refused(workspace, trained, directory, channels, message):
    workspace.configure("more", base_channels=channels, retrain_from=str(trained.model("learned") / directory))
    with pytest.raises(InputError, match=message):
        workspace.trainer("more", 0, EXTENDED).initialize()


def test_upkern_resizes_the_depthwise_kernels_and_copies_the_rest(workspace):
    workspace.train(trainer="nnUNetTrainerMedNeXt_S_k3")
    source = workspace.checkpoint(trainer="nnUNetTrainerMedNeXt_S_k3")["network_weights"]
    trainer = workspace.trainer(trainer="nnUNetTrainerMedNeXt_S_k5_UpKern")
    trainer.initialize()
    for key, value in trainer.network.state_dict().items():
        resized = key.endswith("conv1.weight")
        assert torch.equal(value, F.interpolate(source[key], (5, 5, 5), mode="trilinear") if resized else source[key])
