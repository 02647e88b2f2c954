"""Small training jobs. Each returns its models, and its FLOPs as worked out by hand."""

import dataclasses
import random
import sys
import warnings

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

BATCH, LENGTH, WIDTH, WORDS, LAYERS = 2, 6, 16, 24, 2
STEPS = 8  # enough for remembered counts and the short way to take over
EAGER, COMPILED = {}, {}


def job(function):
    EAGER[function.__name__] = function
    return function


def compiled_job(function):
    COMPILED[function.__name__] = function
    return function


def compile(target, **options):
    return torch.compile(target, backend="aot_eager", **options)


def fused(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def with_dropout(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1)


def by_hand(q, k, v):
    return torch.einsum("bhls,bhsd->bhld", (q @ k.transpose(-1, -2)).softmax(-1), v)


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.qkv, self.out = (
            attend,
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(functional.dropout(self.up(x).relu(), 0.1, self.training))


class Decoder(nn.Module):
    def __init__(self, attend=fused, run=lambda block, x: block(x), head=True):
        super().__init__()
        self.run, self.head, self.embedding = run, head, nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(attend) for _ in range(LAYERS))

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = self.run(block, x)
        return x @ self.embedding.weight.T if self.head else x


def layers(length=LENGTH):
    return 2 * BATCH * length * 12 * WIDTH**2


def attention(length=LENGTH):
    return 4 * BATCH * length**2 * WIDTH


def head(length=LENGTH):
    return 2 * BATCH * length * WIDTH * WORDS


def forward(length=LENGTH):
    return LAYERS * (layers(length) + attention(length)) + head(length)


def ids(length=LENGTH):
    return torch.randint(WORDS, (BATCH, length))


def train(model, loss=None, batches=None, accumulation=1):
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=1e-4)
    for step, batch in enumerate(batches or (ids() for _ in range(STEPS)), 1):
        (loss or model)(batch).float().square().mean().backward()
        if step % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model


def floats(*shape):
    return (torch.randn(shape) for _ in range(STEPS))


def checkpointed(reentrant):
    return lambda block, x: checkpoint(block, x, use_reentrant=reentrant)


WHOLE = STEPS * 3 * forward()
DECODERS = {
    "fused_attention": {},
    "attention_with_dropout": {"attend": with_dropout},
    "attention_by_hand": {"attend": by_hand},
    "checkpoints": {"run": checkpointed(False)},
    "reentrant_checkpoints": {"run": checkpointed(True)},
}
for name, options in DECODERS.items():
    EAGER[name] = lambda options=options: (train(Decoder(**options)), WHOLE)
    COMPILED[f"compiled_{name}"] = lambda options=options: (
        train(compile(Decoder(**options))),
        WHOLE,
    )


def with_compiled_twin(function):
    """`function` takes what to apply to its model."""
    EAGER[function.__name__] = lambda: function(lambda model: model)
    COMPILED[f"compiled_{function.__name__}"] = lambda: function(compile)


@with_compiled_twin
def changing_lengths_with_accumulation(wrap):
    lengths = [3 + step * 7 % 11 for step in range(40)]
    model = train(wrap(Decoder()), batches=map(ids, lengths), accumulation=4)
    return model, sum(3 * forward(length) for length in lengths)


@with_compiled_twin
def a_frozen_prefix(wrap):
    model = Decoder(head=False)
    model.embedding.requires_grad_(False), model.blocks[0].requires_grad_(False)
    first_input = 2 * BATCH * LENGTH * 3 * WIDTH**2
    return train(wrap(model)), STEPS * (4 * (layers() + attention()) - first_input)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a, self.b = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


@with_compiled_twin
def lora_with_checkpoints(wrap):
    model = Decoder(run=checkpointed(False)).requires_grad_(False)
    for block in model.blocks:
        block.qkv = Adapted(block.qkv)
    row = 2 * BATCH * LENGTH * WIDTH
    whole = 2 * head() + LAYERS * (2 * layers() + 3 * attention() + 3 * row * (2 + 3 * 2))
    return train(wrap(model)), STEPS * (whole - row * (3 * WIDTH + 2))


@with_compiled_twin
def convolutions(wrap):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 12, 3, stride=2, padding=1, groups=4),
        nn.ConvTranspose2d(12, 6, 2, stride=2, groups=2),
        nn.Flatten(2),
        nn.Conv1d(6, 5, 5),
    )
    first, rest = 64 * 8 * 3 * 9, 16 * 12 * 2 * 9 + 16 * 12 * 3 * 4 + 60 * 5 * 6 * 5
    train(wrap(model), batches=floats(BATCH, 3, 8, 8))
    return model, STEPS * 2 * BATCH * (2 * first + 3 * rest)


def encoder_layer():
    return nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, batch_first=True)


@with_compiled_twin
def multi_head_attention(wrap):
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), encoder_layer())
    return train(wrap(model)), STEPS * 3 * (layers() + attention())


@with_compiled_twin
def a_frozen_encoder_on_its_fast_path(wrap):
    model = nn.Sequential(encoder_layer().requires_grad_(False).eval(), nn.Linear(WIDTH, WORDS))
    train(wrap(model), batches=floats(BATCH, LENGTH, WIDTH))
    return model, STEPS * (layers() + attention() + 2 * head())


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = kind(WIDTH, WIDTH, 2, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.layers(self.embedding(ids))[0]


def recurrent(gates):
    return 2 * 2 * BATCH * LENGTH * gates * WIDTH * (2 * WIDTH + 3 * WIDTH)


@with_compiled_twin
def an_lstm(wrap):
    return train(wrap(Recurrent(nn.LSTM))), STEPS * 3 * recurrent(4)


@job
def a_gru():
    first_states = 4 * 2 * BATCH * 3 * WIDTH**2  # need no gradient
    return train(Recurrent(nn.GRU)), STEPS * (3 * recurrent(3) - first_states)


@with_compiled_twin
def logits_outside_the_model(wrap):
    model = Decoder(head=False)
    lengths, call = [4] * 8 + [5, 4, 5, 5, 5, 4, 4, 6, 6], wrap(model)
    train(model, lambda x: call(x) @ model.embedding.weight.T, map(ids, lengths))
    return model, sum(3 * forward(length) for length in lengths)


@job
def a_product_before_any_module():
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    train(model, lambda x: model(x @ model.weight), floats(BATCH, WIDTH))
    return model, STEPS * 5 * 2 * BATCH * WIDTH**2


@job
def no_module_at_all():
    model = nn.Linear(WIDTH, WIDTH)
    train(model, lambda x: x @ model.weight, floats(BATCH, WIDTH))
    return model, STEPS * 2 * 2 * BATCH * WIDTH**2


@job
def two_towers_with_a_contrastive_loss():
    towers = nn.ModuleList([Decoder(head=False), Decoder(head=False)])
    lengths = [(3 + step % 2, 3 + step // 3 % 3) for step in range(30)]

    def loss(pair):
        left, right = (tower(ids(n)).mean(1) for tower, n in zip(towers, pair, strict=True))
        return left @ right.T

    each = sum(forward(n) - head(n) for pair in lengths for n in pair)
    return train(towers, loss, lengths), 3 * (each + 30 * 2 * BATCH**2 * WIDTH)


@job
def a_second_input_of_changing_length():
    class Pair(nn.Linear):
        def forward(self, source, target):
            return super().forward(torch.cat([source, target]))

    model, rows = Pair(WIDTH, WIDTH), [1 + step // 2 % 3 for step in range(30)]
    rows = [1] * STEPS + [9] * STEPS + rows
    train(model, lambda n: model(torch.ones(2, WIDTH), torch.ones(n, WIDTH)), rows)
    return model, sum(2 * 2 * (2 + n) * WIDTH**2 for n in rows)


def settings(values):
    class Top(nn.Linear):
        def forward(self, x, step, rows):
            return super().forward(x[: int(rows)])

    model, x = Top(WIDTH, WIDTH), torch.ones(20, WIDTH)
    train(model, lambda each: model(x, step=each[0], rows=each[1]), enumerate(values))
    return model, sum(map(int, values)) * 2 * 2 * WIDTH**2


EAGER["a_number_that_changes_the_work"] = lambda: settings([1] * 20 + [9] * 4 + [1, 5, 9])
EAGER["a_word_that_changes_the_work"] = lambda: settings("1" * 20 + "9999")
EAGER["a_number_with_many_values"] = lambda: settings([1] * 20 + [*range(1, 20)] * 2)


@dataclasses.dataclass(slots=True)
class Slotted:
    rows: torch.Tensor


def short_batches(pack, unpack):
    class Unpacking(nn.Linear):
        def forward(self, batch):
            return super().forward(unpack(batch))

    rows = [4] * STEPS + [2, 4, 4, 1]
    model = train(Unpacking(WIDTH, WIDTH), batches=(pack(torch.ones(n, WIDTH)) for n in rows))
    return model, sum(rows) * 2 * 2 * WIDTH**2


EAGER["short_batches_as_arrays"] = lambda: short_batches(torch.Tensor.numpy, torch.from_numpy)
EAGER["short_batches_as_lists"] = lambda: short_batches(torch.Tensor.tolist, torch.tensor)
EAGER["short_batches_in_slots"] = lambda: short_batches(Slotted, lambda batch: batch.rows)


@with_compiled_twin
def autocast(wrap):
    model = Decoder()
    return train(model, torch.autocast("cpu")(wrap(model))), WHOLE


@with_compiled_twin
def a_teacher_and_evaluations(wrap):
    student, teacher = wrap(Decoder()), wrap(Decoder().eval())
    loader = DataLoader(torch.randint(WORDS, (4 * BATCH, LENGTH)), BATCH)

    def loss(batch):
        with torch.no_grad():
            target = teacher(batch)
        return student(batch) - target

    for _ in range(3):
        student.eval()
        with torch.no_grad():
            for batch in loader:
                loss(batch)
        train(student.train(), loss, loader)
    return student, 12 * 4 * forward()


@job
def a_teachers_logits_outside_it():
    student, teacher = Decoder(), Decoder(head=False).requires_grad_(False)
    train(student, lambda x: teacher(x) @ teacher.embedding.weight.T - student(x))
    return student, STEPS * 4 * forward()


def varying_calls(numbers, *, itself=False, has_loader=False):
    model = Decoder()
    teacher, left = model if itself else Decoder().eval(), iter(numbers)

    def loss(batch):
        with torch.no_grad():
            for _ in range(next(left)):
                teacher(batch)
        return model(batch)

    batches = [ids() for _ in numbers]
    train(model, loss, DataLoader(batches, None) if has_loader else batches)
    return model, (3 * len(numbers) + sum(numbers)) * forward()


def at_random(*numbers):
    return random.Random(0).choices(numbers, k=40)


EAGER["a_teacher_called_one_to_four_times"] = lambda: varying_calls(at_random(1, 2, 3, 4))
EAGER["a_teacher_called_now_and_then"] = lambda: varying_calls(at_random(0, 0, 1, 3))
EAGER["a_teacher_for_every_fourth_pass"] = lambda: varying_calls([0, 0, 0, 2] * 6)
EAGER["self_conditioning"] = lambda: varying_calls(at_random(0, 1), itself=True)
EAGER["self_conditioning_with_a_loader"] = lambda: varying_calls(
    at_random(0, 1), itself=True, has_loader=True
)


@job
def short_epochs_and_no_evaluation_mode():
    backbone, last = Decoder(head=False).requires_grad_(False), nn.Linear(WIDTH, WORDS)
    loader = DataLoader([ids() for _ in range(3)], None)
    for _ in range(STEPS):
        train(last, lambda x: last(backbone(x)), loader)
        with torch.no_grad():
            for batch in loader:
                last(backbone(batch))
    return last, 3 * STEPS * (forward() + head())


def evaluations(mode, grad):
    model = Decoder()
    for _ in range(3):
        mode(model)
        with torch.set_grad_enabled(grad):
            model(ids()), model(ids()), model(ids(9))
        train(model.train())
    return model, 3 * WHOLE


EAGER["evaluations_with_no_loader"] = lambda: evaluations(nn.Module.eval, False)
EAGER["evaluations_in_training_mode"] = lambda: evaluations(nn.Module.train, False)
EAGER["evaluations_with_gradients"] = lambda: evaluations(lambda model: model.eval(), True)


@with_compiled_twin
def a_gan(wrap):
    maker, critic = wrap(nn.Linear(4, WIDTH)), wrap(nn.Linear(WIDTH, 3))
    optimizers = [torch.optim.SGD(x.parameters(), lr=0.01) for x in (critic, maker)]
    for real in floats(BATCH, WIDTH):
        fake = maker(torch.randn(BATCH, 4))
        (critic(fake.detach()) - critic(real)).mean().backward()
        optimizers[0].step()
        critic(fake).mean().backward()
        optimizers[1].step()
    return nn.ModuleList([maker, critic]), STEPS * 2 * BATCH * WIDTH * (2 * 4 + (4 + 3) * 3)


@job
def a_gradient_penalty():
    model = nn.Linear(WIDTH, 3)

    def loss(x):
        return torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0]

    return train(model, loss, floats(BATCH, WIDTH)), STEPS * 3 * 2 * BATCH * WIDTH * 3


@job
def two_backward_passes_of_one_graph():
    model = Decoder()

    def loss(batch):
        (out := model(batch)).mean().backward(retain_graph=True)
        return out

    return train(model, loss), STEPS * 5 * forward()


@job
def layers_that_thaw():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.Linear(WIDTH, WIDTH))
    train(model, lambda x: model(input=x), floats(BATCH, WIDTH))
    train(model.requires_grad_(), lambda x: model(input=x), floats(BATCH, WIDTH))
    return model, STEPS * (3 + 5) * 2 * BATCH * WIDTH**2


@job
def experts_that_drop_tokens():
    routed = []

    class Expert(nn.Linear):
        def forward(self, x):
            routed.append(len(chosen := x[x[:, 0] > 0]))
            return super().forward(chosen)

    model = train(Expert(WIDTH, WIDTH), batches=(torch.randn(40, WIDTH) for _ in range(40)))
    return model, sum(routed) * 2 * 2 * WIDTH**2


class Gate(torch.autograd.Function):
    """Elementwise, and outside PyTorch."""

    @staticmethod
    def forward(context, a, b):
        context.save_for_backward(a, b)
        return torch.from_numpy(a.detach().numpy() * b.detach().numpy())

    @staticmethod
    def backward(context, grad):
        a, b = context.saved_tensors
        return grad * b, grad * a


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        return grad @ weight.T, x.T @ grad


class Custom(nn.Module):
    def __init__(self, product=Product.apply, gate=torch.mul):
        super().__init__()
        self.first, self.product, self.gate = nn.Linear(WIDTH, WIDTH), product, gate
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, x):
        return self.product(self.gate(x := self.first(x), x.tanh()), self.weight)


CUSTOM = STEPS * 5 * 2 * BATCH * WIDTH**2


@with_compiled_twin
def a_custom_function_made_of_operators(wrap):
    return train(wrap(Custom()), batches=floats(BATCH, WIDTH)), CUSTOM


@job
def an_elementwise_kernel():
    return train(Custom(gate=Gate.apply), batches=floats(BATCH, WIDTH)), CUSTOM


@job
def a_custom_function_before_any_module():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: 2 * x)

    model = nn.Linear(WIDTH, WIDTH)
    train(model, lambda x: model(Twice.apply(x + model.bias)), floats(BATCH, WIDTH))
    return model, STEPS * 3 * 2 * BATCH * WIDTH**2


@job
def an_inner_step_by_torch_func():
    model = nn.Linear(WIDTH, WIDTH, bias=False)

    def inner(weight, x):
        return torch.func.functional_call(model, {"weight": weight}, x).sum()

    def loss(x):
        return inner(model.weight - torch.func.grad(inner)(model.weight, x), x)

    return train(model, loss, floats(BATCH, WIDTH)), STEPS * 4 * 2 * BATCH * WIDTH**2


@job
def torchscript():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = torch.jit._script.script(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        )
    return train(model, batches=floats(BATCH, WIDTH)), CUSTOM


@compiled_job
def graph_breaks():
    def run(block, x):
        torch._dynamo.graph_break()
        return block(x)

    return train(compile(Decoder(run=run))), WHOLE


def regional(run):
    model = Decoder(run=run)
    for block in model.blocks:
        block.compile(backend="aot_eager")
    return train(model), WHOLE


COMPILED["compiled_blocks_in_checkpoints"] = lambda: regional(checkpointed(False))
COMPILED["compiled_blocks_in_reentrant_checkpoints"] = lambda: regional(checkpointed(True))


@compiled_job
def a_compiled_function_that_calls_the_model():
    model, lengths = Decoder(), [3 + step % 4 for step in range(16)]
    call = compile(lambda x: model(x), dynamic=True)
    with torch.no_grad():
        call(ids())
    return train(model, call, map(ids, lengths)), sum(3 * forward(length) for length in lengths)


@compiled_job
def a_compiled_step():
    optimizer = torch.optim.SGD((model := Decoder()).parameters(), lr=1e-4)

    @compile
    def step(batch):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(STEPS):
        step(ids())
    return model, WHOLE


@compiled_job
def the_eager_backend():
    return train(torch.compile(Decoder(run=checkpointed(False)), backend="eager")), WHOLE


@compiled_job
def a_compiled_function_after_inference_mode():
    model, teacher, twice = Decoder(), Decoder(), compile(lambda x: 2 * x)

    def loss(batch):
        teacher.embedding(batch), twice(batch)
        with torch.inference_mode():
            teacher(batch)
        return twice(model(batch))

    return train(model, loss), STEPS * 4 * forward()


@job
def a_transformers_model_with_frozen_layers():
    model, words = llama(), torch.randint(WORDS, (STEPS, BATCH, LENGTH))
    model.model.embed_tokens.requires_grad_(False), model.model.layers[0].requires_grad_(False)
    train(model, lambda x: model(input_ids=x, labels=x).loss, [*words])
    return model, STEPS * (4 * llama_layer() + 3 * head())


@job
def a_transformers_model_with_lora_and_checkpoints():
    import peft

    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["o_proj"]))
    model.gradient_checkpointing_enable()
    train(model, lambda x: model(input_ids=x, labels=x).loss)
    adapters, weights = 2 * BATCH * LENGTH * 2 * 2 * WIDTH, llama_layer() - attention()
    each = 2 * weights + 3 * attention() + 3 * adapters
    return model, STEPS * (LAYERS * each + 2 * head())


def llama():
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "vocab_size": WORDS}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=LAYERS, use_cache=False, **sizes, **heads)
    )


def llama_layer():
    return 2 * BATCH * LENGTH * (1 + 1 + 1 + 3 * 2) * WIDTH**2 + attention()


@job
def a_loss_that_is_made_at_each_step():
    model = Decoder()
    return train(model, lambda x: nn.CrossEntropyLoss()(model(x).mT, x)), WHOLE


@job
def training_in_evaluation_mode():
    return train(train(Decoder()).eval()), 2 * WHOLE


@job
def an_evaluation_after_each_step():
    model = Decoder()

    def loss(batch):
        with torch.no_grad():
            model.eval()(ids(9))
        return model.train()(batch)

    return train(model, loss), WHOLE


@job
def a_frozen_backbone_and_no_evaluation_mode():
    backbone, last = Decoder(head=False).requires_grad_(False), nn.Linear(WIDTH, WORDS)
    for _ in range(3):
        train(last, lambda x: last(backbone(x)))
        with torch.no_grad():
            for _ in range(70):
                last(backbone(ids()))
    return last, 3 * STEPS * (forward() + head())


@job
def samples_from_an_averaged_model():
    model, average = Decoder(), Decoder().requires_grad_(False)
    for _ in range(6):
        train(model), average(ids()), average(ids())
    return model, 6 * WHOLE


@job
def a_part_that_is_kept_in_evaluation_mode():
    return train(Decoder(run=lambda block, x: block.eval()(x))), WHOLE


@job
def a_sweep():
    models = [train(Decoder()).eval() for _ in range(3)]
    return models[-1], 3 * WHOLE


if __name__ == "__main__":
    for name in sys.stdin:
        print((EAGER | COMPILED)[name.strip()]()[1], flush=True)
