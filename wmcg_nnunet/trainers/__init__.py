"""The nnU-Net trainers and planner. `from wmcg_nnunet.trainers import nnUNetTrainerWMCG_S` loads them on demand."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from wmcg_nnunet.trainers.trainer import WMCGTrainer


def __getattr__(name: str) -> "type[WMCGTrainer]":
    from wmcg_nnunet.integration.class_search import find_class

    if cls := find_class(name):
        return cls
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
