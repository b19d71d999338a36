"""Code that looks at data which a virtual card doesn't hold. A comment that starts with `line:` names its line."""

import gc
import io
import logging
import math
import os
from pathlib import Path

import torch
from checks import allocated, first_run_only, noted, peak

first_run_only()


def unknown(*shape):
    return torch.randn(1024, 1024, device="cuda").flatten()[: torch.Size(shape).numel()].view(shape).clone()


@noted
def accuracy():
    net, labels = torch.nn.Linear(1024, 1).cuda(), torch.randint(2, (256, 1), device="cuda")
    right = (net(torch.randn(256, 1024, device="cuda")) > 0) == labels
    total = torch.zeros((), dtype=torch.long, device="cuda")
    for _ in range(4):
        total += right.sum()
    correct = right.sum().item()  # line: correct
    return [correct, total.item(), right.long().sum().item(), right[:2].tolist()]


@noted
def consistency():
    x, y = unknown(), unknown()
    pairs = [[bool(x < y), bool(x >= y), bool(y < x), bool(y > x), bool(x == y), bool(~(x < y))] for _ in range(4)]
    mask = unknown(8) > 0
    numbers = [bool(x < 2), bool(x >= 2), bool(x > 0.5), x.item()]
    return {"pairs": pairs, "numbers": numbers, "mask": [bool(mask.any()), bool(mask.all()), bool(~mask.any())]}


@noted
def healthy_loop():
    net = torch.nn.Linear(1024, 1024).cuda()
    optimiser, best, saved, steps = torch.optim.SGD(net.parameters(), 0.1), float("inf"), [], 0
    for epoch in range(5):
        output = net(unknown(256, 1024))
        assert (output.softmax(-1) >= 0).all()
        if (output > 1e4).any():
            raise ValueError("diverged")
        loss = output.mean()
        loss.backward()
        if torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0) > 0.5:
            continue
        optimiser.step()
        steps += 1
        print(loss.item())
        if loss < best:  # line: best
            best = loss
            saved.append(epoch)
        if loss > 4 * best:
            break
        if (output > 0).float().mean() > 0.99:
            break
        error = output.std().item()
        if error < 2:
            break
    return {"steps": steps, "saved": saved}


@noted
def converging():
    def improve():
        weights, best = unknown(1024, 1024), unknown()
        for _ in range(5):
            if not weights.mean() < best:
                break

    gc.collect()
    gc.disable()
    before = allocated()
    improve()
    kept = allocated() - before
    gc.enable()
    return kept


@noted
def idle_expert():
    states, nobody = unknown(64, 4), torch.zeros(0, dtype=torch.long, device="cuda")
    return list(states.index_add(0, nobody, states[nobody]).index_add_(0, nobody, states[nobody]).shape)


@noted
def experts():
    ran, scores = 0, unknown(64, 4)
    for expert in range(4):
        mask = scores[:, expert] > 0
        if not mask.any():
            continue
        if mask.sum() == 0:
            continue
        if mask.all():
            continue
        ran += scores.exp().dim() // 2
    return ran


@noted
def skipped_branch():
    if unknown() < 0.1:  # line: skipped
        return unknown(4).exp().numel()
    return 0


@noted
def early_exit():
    for turn in range(3):  # noqa: B007
        loss = unknown(4).mean()
        print(loss.item())
        if loss < 2:
            break
    return turn


@noted
def chosen():
    taken = []
    if unknown() < 0.1:  # line: chosen truth
        taken.append(unknown(4).exp().numel())
    return [taken, unknown().long().item()]  # line: chosen number


@noted
def made_up_integer():
    return len(torch.zeros(unknown(4).long().max().item(), device="cuda"))


@noted
def reported_integer():
    print(unknown(4).long().max().item())


@noted
def size_from_a_float():
    share = (unknown(8) > 0).float().mean().item()
    rows = int(share * 100)
    return len(torch.zeros(rows, 8, device="cuda"))


@noted
def size_from_a_count():
    kept = (unknown(8) > 0).sum()
    return len(torch.zeros(kept.item(), device="cuda"))  # line: count


@noted
def size_from_what_is_left():
    dropped = int(8 - (unknown(8) > 0).sum())
    return len(torch.zeros(dropped, device="cuda"))


def validate():
    total = 0.0
    for _ in range(3):
        total += unknown(4).mean().item()
    return total / 3


class Patience:
    def __init__(self):
        self.best, self.waited, self.should_stop = math.inf, 0, False

    def __call__(self, loss):
        if loss < self.best - 1e-3:
            self.best, self.waited = loss, 0
        else:
            self.waited += 1
            self.should_stop = self.waited >= 2


@noted
def early_stopping_on_a_loss():
    patience, epochs, losses = Patience(), 10, []
    for _epoch in range(epochs):
        losses.append(validate())
        patience(losses[-1])
        if patience.should_stop:
            break
    return losses


@noted
def early_stopping_on_tensors():
    best, waited, turns = unknown(), 0, 0
    for _epoch in range(10):
        score, turns = unknown(), turns + 1
        if score > best:
            best, waited = score, 0
        else:
            waited += 1
        if waited == 2:
            break
    return turns


@noted
def early_stopping_on_a_score():
    best, waited = 0, 0
    for epoch in range(10):  # noqa: B007
        score = validate()
        waited = 0 if score > best else waited + 1
        best = max(best, score)
        if waited == 2:
            break
    return epoch


@noted
def early_stopping_on_picks():
    best, waited, labels = -1, 0, torch.arange(8, device="cuda")
    for epoch in range(10):  # noqa: B007
        accuracy = (unknown(8, 4).argmax(1) == labels).float().mean().item()
        waited = 0 if accuracy > best else waited + 1
        best = max(best, accuracy)
        if waited == 2:
            break
    return epoch


@noted
def own_generation(end=0):
    tokens = []
    while True:
        tokens.append(unknown(50).argmax().item())
        if tokens[-1] == end or len(tokens) >= 1200:
            break
    return len(tokens)


@noted
def generation_without_a_limit():
    length = 0
    while unknown(50).argmax() != 0:
        length += 1
    return length


@noted
def work_behind_a_number(target=0.2):
    if validate() < target:  # line: never
        unknown(4)
    if validate() > target:
        unknown(4)


@noted
def work_behind_a_copy():
    scores = unknown(8).cpu()
    if scores.max() > 0.5:
        unknown(4)


@noted
def mask_from_a_copy():
    scores = unknown(8)
    return len(scores[scores.cpu() > 0.5])


@noted
def lifetimes_are_untouched():
    held = []
    for _step in range(3):
        block = unknown(1024)
        if block.mean().item() * 2 < 0.1:
            break
        del block
        held.append(allocated())
    return held


@noted
def mixed_precision():
    net, scaler, steps = torch.nn.Linear(1024, 1024).cuda(), torch.cuda.amp.GradScaler(), []
    optimiser = torch.optim.AdamW(net.parameters())
    optimiser.register_step_post_hook(lambda *_: steps.append(scaler.get_scale()))
    for _ in range(3):
        with torch.autocast("cuda"):
            loss = net(unknown(256, 1024)).mean()
        if torch.isnan(loss) or not math.isfinite(loss.item()) or loss != loss:
            continue
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        if any(not weight.grad.isfinite().all() or weight.grad.isinf().any() for weight in net.parameters()):
            continue
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0, error_if_nonfinite=True)
        scaler.step(optimiser)
        scaler.update()
    return steps


@noted
def bounds():
    x, ids = unknown(6, 5), unknown(30).long()
    mask = x > 0
    found = {
        "nonzero": mask.nonzero(),  # line: nonzero
        "where": torch.where(mask)[1],
        "rows": x[mask[:, 0]],
        "masked_select": x.masked_select(mask),
        "unique": ids.unique(),
        "unique truths": mask.unique(),
        "unique rows": x.unique(dim=0),
        "unique classes": torch.arange(4, device="cuda")[ids].unique(),
        "inverse": x.unique(return_inverse=True)[1],
        "runs": ids.unique_consecutive(return_counts=True)[1],
        "bins": ids.bincount(minlength=7),
        "repeats": x.repeat_interleave(mask.sum(1), dim=0),
        "chosen": mask.nonzero(),  # line: chosen count
    }
    return {name: list(tensor.shape) for name, tensor in found.items()}


@noted
def sampled():
    """As detection models pick their samples. The two picks needn't overlap."""
    labels, picks = unknown(1000), []
    for candidates, count in ((labels > 0, 16), (labels < 0, 48)):
        places = candidates.nonzero()[:, 0]
        picks.append(torch.zeros(1000, dtype=torch.uint8, device="cuda"))
        picks[-1][places[torch.randperm(len(places), device="cuda")[:count]]] = 1
    return [len((picks[0] | picks[1]).nonzero()), len(torch.cat(picks).nonzero()), int(picks[0].bool().sum())]


@noted
def unbounded():
    return len(unknown(30).long().bincount())


@noted
def self_checks():
    a, b = unknown(8, 8), unknown(8, 8)
    torch.testing.assert_close(a, b)
    passed = [torch.allclose(a, b, atol=0.5), torch.equal(a, b), bool(torch.isclose(a, b).all())]
    passed.append(bool((a - b).abs().max() < 1e-3))
    gap = torch.max(torch.abs(a - b)).item()
    if gap > 1e-3 or (~torch.isclose(a, b)).any():
        return len(unknown(4))
    return passed


@noted
def convergence():
    centers, turns = unknown(8), 0
    for _turn in range(7):
        before, centers, turns = centers, centers * 2, turns + 1
        if torch.allclose(centers, before):
            break
    return turns


@noted
def logging_and_saving():
    net, best, history = torch.nn.Linear(1024, 1024).cuda(), math.inf, []
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    for epoch in range(3):
        loss = validate()
        history.append(loss)
        scheduler.step(loss)
        if loss > 5:
            logging.getLogger(__name__).warning("epoch %d has a loss of %.2f", epoch, loss)
        if loss < best:
            best, best_epoch = loss, epoch
            torch.save(net.state_dict(), io.BytesIO())
    return best_epoch


@noted
def growing_without_end():
    kept = []
    while unknown().item() > 1e-3:
        kept.append(torch.empty(8, device="cuda"))
    return len(kept)


@noted
def written_through_a_mask():
    x = torch.randn(1024, 1024, device="cuda")
    mask, one = x > 0, x[0, :1]
    torch.cuda.reset_peak_memory_stats()
    before = allocated()
    x[mask] = 0
    filled = peak() - before
    x[mask] = one
    return [filled, peak() - before]


@noted
def routing():
    """As transformers' mixtures of experts do it, with too many flags for a small tensor."""
    tokens, picks, count = 8192, 8, 64
    chosen = torch.randn(tokens, count, device="cuda").topk(picks).indices
    routes = torch.nn.functional.one_hot(chosen, count).permute(2, 1, 0)
    loads = [len(torch.where(routes[expert[0]])[1]) for expert in (routes.sum((-1, -2)) > 0).nonzero()]
    sizes = chosen.flatten().add(unknown().long()).bincount(minlength=count).tolist()
    return {"loads": loads, "sizes": sizes}


@noted
def checked_inside_torch():
    x = unknown(4, 4).requires_grad_()
    (x.prod() + x.cumprod(0).sum()).backward()
    drawn = torch.distributions.Normal(unknown(4), unknown(4)).sample()
    return [list(each.shape) for each in (torch.linalg.inv(x), torch.linalg.cholesky(x), x.grad, drawn)]


@noted
def endless_loops():
    turns = [0, 0, 0]
    while (unknown(4) > 0).any():
        turns[0] += 1
    while unknown().item() > 1e-3:
        turns[1] += 1
    while True:
        turns[2] += 1
        if unknown() < 1e-3:
            break
    return turns


@noted
def endless_through_a_function(tolerance=1e-3):
    turns, error = 0, 1.0
    while error > tolerance:
        turns, error = turns + 1, validate()
    return turns


@noted
def short_loops_again_and_again():
    for _ in range(1100):
        error = 9.0
        while error > 2:
            error = abs(unknown().item())
        unknown()
    return error


@noted
def long_loop():
    turns, error, residual = 0, 1.0, unknown()
    while error > 1e-3 and turns < 1001:
        turns, error = turns + 1, abs(residual.item())  # line: long loop
    return turns


@noted
def generation():
    """As transformers ends it, for tokens that are unknown."""
    unfinished, length, done = torch.ones(2, dtype=torch.long, device="cuda"), 0, False
    while not done:
        length += 1
        at_limit = torch.full((2,), length >= 150, device="cuda")
        unfinished = unfinished & ~(at_limit | (unknown(2).long() == 2))
        done = unfinished.max() == 0
        assert length <= 150
    return length


@noted
def drawn_later():
    def draw():
        return torch.randint(5, 10, (1 << 20,), device="cuda")

    def host_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    before = host_bytes()
    many = [draw() for _ in range(500)]
    taken = host_bytes() - before
    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    return [taken, many[7].unique().tolist(), torch.equal(second, first), torch.equal(draw(), first)]


@noted
def small_model():
    """It comes last, because it uses up the host's patience."""
    torch.set_num_threads(2)
    weights = [torch.nn.Parameter(torch.full((256, 256), 2.0, device="cuda")) for _ in range(1000)]
    squares = [weight.square().mean() for weight in weights]
    plain = torch.full((8,), 2.0, device="cuda").square().sum().item()
    return {"first": squares[0].item(), "last": squares[-1].item(), "plain": plain, "threads": torch.get_num_threads()}
