"""One step of training: the optimizers, the schedule that they follow, and the average of the weights."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.nn import functional

from bese.errors import InputError
from bese.gpt.config import Config
from bese.gpt.model import GPT, LanguageModel, Role, TiedHead, seeded
from bese.gpt.model_file import model_definitions
from bese.gpt.runtime import Runtime, cudnn_attention

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Muon's published coefficients


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """Push every singular value of each matrix in a stack (count, rows, columns) towards one.

    Each step applies a*s + b*s**3 + c*s**5 to the singular values s, and leaves the singular vectors alone.
    """
    a, b, c = NEWTON_SCHULZ
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices  # The Gram matrix of the short side is the cheap one.
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Muon (Keller Jordan and others, 2024): momentum whose update is made nearly orthogonal.

    Matrices of one shape are updated as one stack, and each rank orthogonalizes its share of the stack.
    Every rank keeps all the momentum. That is cheap, and lets a checkpoint resume on any number of ranks.
    """

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        momentum: float = 0.95,
        *,
        steps: int = 5,
        weight_decay: float = 0.0,
        row_norm: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for matrix in matrices:
            by_shape.setdefault(matrix.shape, []).append(matrix)
        groups = [{"params": same_shape} for same_shape in by_shape.values()]
        super().__init__(groups, {"lr": lr, "momentum": momentum})
        self.steps, self.weight_decay, self.row_norm, self.dtype = steps, weight_decay, row_norm, dtype
        self.momentum_at: Callable[[int], float] | None = None  # If set, it gives each step's momentum.

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices, momentum = group["params"], group["momentum"]
            gradients = torch.stack([matrix.grad for matrix in matrices])
            state = self.state[matrices[0]]
            if not state:
                state["velocity"] = torch.zeros_like(gradients)
            velocity = state["velocity"].mul_(momentum).add_(gradients)
            updates = self._orthogonalize_shared(gradients.add_(velocity, alpha=momentum))  # Nesterov
            rows, columns = matrices[0].shape
            rate = group["lr"] * max(1, rows / columns) ** 0.5
            if self.weight_decay:
                torch._foreach_mul_(matrices, 1 - self.weight_decay * group["lr"])
            torch._foreach_add_(matrices, updates.unbind(), alpha=-rate)

    def _orthogonalize_shared(self, stack: Tensor) -> Tensor:
        rank, ranks = (
            (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
        )
        share = -(-len(stack) // ranks)
        mine = stack[rank * share : (rank + 1) * share]
        if self.row_norm:  # Rows of equal length give Newton-Schulz a better conditioned start.
            mine = functional.normalize(mine, dim=2, eps=1e-7)
        result = orthogonalize(mine.to(self.dtype), self.steps)
        if ranks > 1:
            padded = result.new_zeros(share, *stack.shape[1:])
            padded[: len(result)] = result
            result = result.new_empty(ranks * share, *stack.shape[1:])
            distributed.all_gather(list(result.split(share)), padded)
        # With the weights' own type and layout, one kernel updates all the matrices.
        return result[: len(stack)].contiguous().float()


def default_optimizers(
    model: LanguageModel, config: Config, without: Iterable[Tensor] = ()
) -> list[torch.optim.Optimizer]:
    """Give each parameter, but those in `without`, the optimizer and the rate that its role calls for."""
    roles, others = model.roles(), set(without)

    def having(*wanted: Role) -> list[Tensor]:
        named = ((name, weights) for name, weights in model.named_parameters() if weights not in others)
        return [weights for name, weights in named if roles[name] in wanted and weights.requires_grad]

    # An embedding that is also the head needs a far lower rate, whatever other heads the model has.
    has_own_head = any(roles[name] is Role.HEAD for name in model.stored_weights())
    tied = not has_own_head or any(isinstance(module, TiedHead) for module in model.modules())
    embed_lr = config.tied_embed_lr if tied else config.embed_lr
    groups = [
        {"params": having(Role.EMBEDDING), "lr": embed_lr, "weight_decay": config.embed_weight_decay},
        {"params": having(Role.CONTROL), "lr": config.scalar_lr, "weight_decay": config.scalar_weight_decay},
        {"params": having(Role.HEAD), "lr": config.head_lr, "weight_decay": config.embed_weight_decay},
    ]
    optimizers: list[torch.optim.Optimizer] = []
    if groups := [group for group in groups if group["params"]]:
        betas = config.beta1, config.beta2
        optimizers.append(torch.optim.AdamW(groups, betas=betas, eps=config.adam_eps, fused=True))
    if matrices := having(Role.ATTENTION, Role.MLP):
        muon = Muon(
            matrices,
            config.matrix_lr,
            steps=config.muon_backend_steps,
            weight_decay=config.muon_weight_decay,
            row_norm=config.muon_row_norm,
            dtype=model.compute_dtype,
        )
        muon.momentum_at = partial(muon_momentum, config)
        optimizers.append(muon)
    return optimizers


class WeightAverage:
    """An exponential moving average of the weights (EMA). It smooths out the noise of the last steps.

    Like Adam's moments, it is divided by the `mass` that its steps have brought, so the first weights, which
    are random, have no share in it.
    """

    def __init__(self, model: LanguageModel, decay: float) -> None:
        self.decay, self.mass, self.current = decay, 0.0, model.state_dict()
        self.averaged = {name: weights.clone() for name, weights in self.current.items()}

    def step(self) -> None:
        self.mass += (1 - self.decay) * (1 - self.mass)
        share = (1 - self.decay) / self.mass
        torch._foreach_lerp_(list(self.averaged.values()), list(self.current.values()), share)

    def state_dict(self) -> dict[str, Tensor]:
        return self.averaged


# ---- The schedule: all that changes in the course of a run ----


class Schedule(NamedTuple):
    """What one step does."""

    progress: float  # The share of the run that is done.
    rate_scale: float  # The factor on every learning rate.
    looped: bool
    seq_len: int


def time_budget(config: Config) -> float:
    """Return the seconds that the steps may take, or 0 if there is no cap. Calibration needs some too."""
    cap = config.max_wallclock_seconds
    return cap - min(config.calibration_seconds, cap / 10) if config.quantizer == "gptq" else cap


def schedule_of(config: Config, step: int, step_seconds: float = 0.0) -> Schedule:
    """Follow the step count or the clock, whichever is further along. `step_seconds` is the mean so far."""
    progress, steps_left = step / max(1, config.iterations), float(config.iterations - step)
    if config.max_wallclock_seconds and step_seconds:
        progress = max(progress, step * step_seconds / time_budget(config))
        steps_left = min(steps_left, time_budget(config) / step_seconds - step)
    return schedule_at(config, min(1.0, progress), steps_left)


def schedule_at(config: Config, progress: float, steps_left: float = float("inf")) -> Schedule:
    if own_rate_scale := model_definitions(config.model_source).get("rate_scale"):
        scale = float(own_rate_scale(progress, config))
        if not 0 <= scale < float("inf"):
            raise InputError(
                f"{config.model_file}: `rate_scale` gave {scale} at the progress {progress}. "
                "Return a finite factor of at least 0."
            )
    else:  # The rates stay whole until the warmdown, and then fall in a line.
        if config.warmdown_frac:
            scale = (1 - progress) / config.warmdown_frac
        else:
            scale = steps_left / config.warmdown_iters if config.warmdown_iters else 1.0
        scale = min(1.0, max(config.min_lr_scale, scale))
    seq_len = next(length for length, end in config.seq_lens if progress < end or end == 1)
    return Schedule(progress, scale, config.loop_passes == 1 or progress >= config.loop_start, seq_len)


def schedule_forms(config: Config) -> list[Schedule]:
    """Return one step of each form that the run takes. Each form is compiled apart."""
    changes = sorted({0.0, config.loop_start, *(end for _, end in config.seq_lens[:-1])})
    steps = [schedule_at(config, progress) for progress in changes]
    return list({(step.looped, step.seq_len): step for step in steps}.values())


def muon_momentum(config: Config, step: int) -> float:
    warm = min(1.0, step / config.muon_momentum_warmup_steps) if config.muon_momentum_warmup_steps else 1.0
    return (1 - warm) * config.muon_momentum_warmup_start + warm * config.muon_momentum


# ---- The step. It never makes the host wait for the GPU. ----


class StepReport:
    """This carries a step's loss and rank 0's clock to the host. They are the same on every rank."""

    def __init__(self, values: Tensor) -> None:
        self.values = values.to("cpu", non_blocking=True, copy=True)
        self.arrival = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def read(self) -> tuple[float, float]:
        if self.arrival:
            self.arrival.synchronize()
        loss, seconds = self.values.tolist()
        return loss, seconds


class Trainer:
    """This holds a model, its gradients, its optimizers and the average of its weights."""

    def __init__(self, model: LanguageModel, runtime: Runtime) -> None:
        self.model, self.config, self.runtime = model.to(runtime.device), model.config, runtime
        self.training_loss = runtime.compiled(model.training_loss)
        self.uses_cudnn = runtime.on_cuda
        if runtime.compiles:
            model.progress = torch.ones((), device=runtime.device)

        # All gradients live in one buffer, followed by the loss and the clock: a step is one all-reduce.
        sizes = {weights: weights.numel() for weights in model.parameters()}
        self.shared = torch.zeros(sum(sizes.values()) + 2, device=runtime.device)
        self.gradients, self.loss, self.clock = self.shared.split([sum(sizes.values()), 1, 1])
        parts = zip(sizes, self.gradients.split(list(sizes.values())), strict=True)
        self.gradient_of = {weights: part.view_as(weights) for weights, part in parts}

        self.optimizers = self._new_optimizers()
        self.average = WeightAverage(model, self.config.ema_decay) if self.config.ema_decay else None

    def step(self, batch: Tensor, step: int, schedule: Schedule, seconds: float = 0.0) -> StepReport:
        """Train on a batch of (passes, inputs then targets, sequences, time)."""
        config, runtime = self.config, self.runtime
        self.follow(schedule)
        # Random numbers, such as dropout's, depend only on these, so a resumed run draws the same ones.
        with seeded(abs(hash((config.seed, step, runtime.rank)))):
            self.compute_gradients(batch)
        self.clock.fill_(seconds if runtime.rank == 0 else 0.0)
        runtime.sum_over_ranks(self.shared)
        if config.grad_clip_norm:
            self.gradients *= (config.grad_clip_norm / (self.gradients.norm() + 1e-6)).clamp(max=1.0)

        with seeded(abs(hash((config.seed, step)))):  # All ranks must make the same update.
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["full_lr"] * schedule.rate_scale
                    if isinstance(optimizer, Muon) and optimizer.momentum_at:
                        group["momentum"] = optimizer.momentum_at(step)
                optimizer.step()
        if self.average:
            self.average.step()
        return StepReport(self.shared[-2:])

    def follow(self, schedule: Schedule) -> None:
        """Tell the model where the run stands."""
        if isinstance(self.model.progress, Tensor):
            self.model.progress.fill_(schedule.progress)
        else:
            self.model.progress = schedule.progress
        if isinstance(self.model, GPT):
            self.model.looped = schedule.looped

    def compute_gradients(self, batch: Tensor, training: bool = True) -> None:
        """Put this rank's share of the mean loss and of its gradients into the shared buffer."""
        self.zero_gradients()
        self.model.train(training)
        with cudnn_attention(self.uses_cudnn):
            for ids, targets in batch:
                loss = self.training_loss(ids, targets) / self.config.train_batch_tokens
                loss.backward()
                self.loss += loss.detach()
        self.model.eval()

    def zero_gradients(self) -> None:
        self.shared.zero_()
        for weights, gradient in self.gradient_of.items():
            weights.grad = gradient  # A user's optimizer may have dropped it.

    def describe_rates(self) -> list[str]:
        """Return a line for each optimizer's rate, with the role and the number of its weights."""
        role_of = dict(zip(self.model.parameters(), self.model.roles().values(), strict=True))
        rates = dict.fromkeys((weights for weights in role_of if weights.requires_grad), "optimizer:none")
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                rate = f"optimizer:{type(optimizer).__name__} lr:{float(group['full_lr']):g}"
                rates |= dict.fromkeys(group["params"], rate)
        counts: Counter[str] = Counter()
        for weights, rate in rates.items():
            counts[f"{rate} role:{role_of[weights].value}"] += weights.numel()
        return [f"{line} weights:{count}" for line, count in counts.items()]

    def final_weights(self) -> dict[str, Tensor]:
        return (self.average or self.model).state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "buffers": {name: part for name, part in self.model.named_buffers() if name != "never_next"},
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "average": self.average.averaged if self.average else {},
            "average_mass": self.average.mass if self.average else 0.0,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for name, values in state["buffers"].items():
            self.model.get_buffer(name).detach().copy_(values)
        self.optimizers = self._new_optimizers()  # A user's optimizer may keep more than its state_dict.
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        if self.average:
            self.average.mass = state["average_mass"]
            for name, weights in self.average.averaged.items():
                weights.copy_(state["average"][name])

    def _new_optimizers(self) -> list[torch.optim.Optimizer]:
        """Build ours or the model file's. Each group remembers its undiminished rate as `full_lr`."""
        build = model_definitions(self.config.model_source).get("build_optimizers", default_optimizers)
        with seeded(self.config.seed):
            optimizers = build(self.model, self.config)
        fault = f"{self.config.model_file}: `build_optimizers` must"
        is_list = isinstance(optimizers, list | tuple) and optimizers
        if not is_list or not all(isinstance(one, torch.optim.Optimizer) for one in optimizers):
            raise InputError(f"{fault} return a list of optimizers.")
        taken: set[Tensor] = set()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if not taken.isdisjoint(group["params"]):
                    raise InputError(f"{fault} give a parameter to only one. Use `without=` for ours.")
                taken.update(group["params"])
                group["full_lr"] = group["lr"]
        return list(optimizers)
