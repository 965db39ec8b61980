"""The loss history of a training run, and its checkpoint file."""

import io
import pickle
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tasclib.refinement.backbone import History
from tasclib.utils.stopwatch import add_reused_seconds
from tasclib.utils.storage import write_bytes

CHECKPOINT_SECONDS = 30.0
_MAX_PENDING_STEPS = 50  # reading the loss synchronises with a GPU, so it is read in batches


class TrainingState:
    """Records the loss terms and saves periodic checkpoints to `path`, if any. Only a finite state is saved."""

    def __init__(
        self, backbone: nn.Module, objective: nn.Module, optimiser: torch.optim.Optimizer, path: Path | None
    ) -> None:
        self.path, self.objective, self.optimiser = path, objective, optimiser
        self.weights = {name: weight for name, weight in backbone.named_parameters() if weight.requires_grad}
        self.history: History = {}
        self.pending_losses: list[Tensor] = []
        self.step_count, self.saved_step_count, self.saved_at = 0, 0, time.monotonic()
        self.started_at = self.saved_at  # on resuming, moved back by the duration of the earlier steps

    @torch.no_grad()
    def restore_checkpoint(self) -> int:
        """Restore the checkpoint, unless it is absent or damaged, and return the number of completed steps."""
        if checkpoint := self._read_checkpoint():
            for name, weight in self.weights.items():
                weight.copy_(checkpoint["weights"][name])
            self.objective.load_state_dict(checkpoint["objective"])
            self.optimiser.load_state_dict(checkpoint["optimiser"])
            self.history = checkpoint["history"]
            self.step_count = self.saved_step_count = checkpoint["step"]
            self.started_at -= checkpoint["seconds"]
            add_reused_seconds(checkpoint["seconds"])
        return self.step_count

    def record_step(self, term_names: list[str], losses: Tensor, is_last: bool) -> None:
        """Record one step's loss terms [terms], and save a checkpoint if one is due."""
        self.pending_losses.append(losses)
        self.step_count += 1
        is_save_due = self.path is not None and time.monotonic() - self.saved_at >= CHECKPOINT_SECONDS
        if not (is_save_due or is_last or len(self.pending_losses) >= _MAX_PENDING_STEPS):
            return
        recent_losses, self.pending_losses = torch.stack(self.pending_losses).cpu(), []
        self._check_finite(recent_losses)
        for name, column in zip(term_names, recent_losses.T.tolist()):
            self.history.setdefault(name, []).extend(column)
        if self.path and (is_save_due or is_last):
            self._save_checkpoint(self.path)

    def _read_checkpoint(self) -> dict[str, Any] | None:
        try:
            return torch.load(self.path, map_location="cpu", weights_only=True) if self.path else None
        except OSError, EOFError, RuntimeError, pickle.UnpicklingError:
            return None

    def _save_checkpoint(self, path: Path) -> None:
        checkpoint = {
            "weights": self.weights,
            "objective": self.objective.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "history": self.history,
            "step": self.step_count,
            "seconds": time.monotonic() - self.started_at,
        }
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_bytes(path, content.getvalue())
        self.saved_step_count, self.saved_at = self.step_count, time.monotonic()

    @torch.no_grad()
    def _check_finite(self, recent_losses: Tensor) -> None:
        invalid_rows = (~recent_losses.isfinite().all(1)).nonzero()
        weights = [weight.flatten() for group in self.optimiser.param_groups for weight in group["params"]]
        if not len(invalid_rows) and torch.cat(weights).isfinite().all():
            return
        step = self.step_count - len(recent_losses) + int(invalid_rows[0]) + 1 if len(invalid_rows) else self.step_count
        message = f"The loss is not finite at step {step}; try a lower lr."
        if self.saved_step_count:
            message += f" The checkpoint of step {self.saved_step_count} is retained in {self.path}."
        raise FloatingPointError(message)
