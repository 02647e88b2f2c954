"""Kinds of JAX training loop, each with the figures that were worked out for it by hand.

`python -m tests.integrations.jax.kinds [NAME]...` prints a line of JSON for each.
"""

import gc
import hashlib
import json
import sys
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import trainstat
from tests.support.scrape import collect

KINDS = {}
B, T, D, V, LAYERS, STEPS = 6, 5, 8, 11, 3, 4
WIDTH, HIDDEN, CLASSES = 7, 9, 3
cross_entropy = optax.softmax_cross_entropy_with_integer_labels
sgd = optax.sgd(0.1)
traces = []


def kind(function):
    KINDS[function.__name__] = function
    return function


def normal(*shape):
    return jnp.asarray(np.random.normal(size=shape).astype("float32") / 4)


def ids(*shape, below=V):
    return np.random.randint(below, size=shape).astype("int32")


def decoder_weights():
    return {"embed": normal(V, D), "layers": normal(LAYERS, 4, D, D), "head": normal(D, V)}


def decoder(weights, tokens, wrap=lambda layer: layer):
    traces.append(1)

    def layer(h, w):
        q, k, v = ((h @ w[i])[:, :, None] for i in range(3))
        return h + jax.nn.dot_product_attention(q, k, v, is_causal=True)[:, :, 0] @ w[3], None

    h, _ = jax.lax.scan(wrap(layer), weights["embed"][tokens[:, :-1]], weights["layers"])
    return cross_entropy(h @ weights["head"], tokens[:, 1:]).mean()


def of_decoder(lengths, loss, rows=B, **others):
    tokens = rows * sum(lengths)
    attention = sum(12 * rows * length**2 * D * LAYERS for length in lengths)
    flops = 6 * tokens * (4 * LAYERS * D * D + D * V) + attention
    steps = len(lengths)
    figures = {"samples": rows * steps, "tokens": tokens, "flops": flops, "loss": loss}
    return figures | {"steps": steps, "global_step": steps} | others


def mlp_weights():
    return [normal(WIDTH, HIDDEN), normal(HIDDEN, CLASSES)]


def labelled(*rows):
    return normal(*rows, WIDTH), ids(*rows, below=CLASSES)


def mlp(weights, x, y):
    traces.append(1)
    return cross_entropy(jnp.tanh(x @ weights[0]) @ weights[1], y).mean()


def of_mlp(samples, loss, steps=STEPS, **others):
    flops = samples * (4 * WIDTH * HIDDEN + 6 * HIDDEN * CLASSES)  # the input needs no gradient
    figures = {"samples": samples, "tokens": None, "flops": flops, "loss": loss}
    return figures | {"steps": steps, "global_step": steps} | others


def descend(weights, gradients):
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients)


def stepper(loss_of):
    def step(weights, *batch):
        loss, gradients = jax.value_and_grad(loss_of)(weights, *batch)
        return descend(weights, gradients), loss

    return step


def train(step, weights, batch):
    for _ in range(STEPS):
        weights, loss = step(weights, *batch())
    return weights, loss


@kind
def scan_remat_donation_and_changing_lengths():
    adam = optax.adamw(1e-2)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(weights, state, batch):
        loss, gradients = jax.value_and_grad(decoder)(weights, batch["ids"], jax.checkpoint)
        updates, state = adam.update(gradients, state, weights)
        metrics = {"gradient": optax.tree.norm(gradients), "loss": loss, "a": jnp.exp(loss)}
        return optax.apply_updates(weights, updates), state, metrics

    state, lengths = adam.init(weights := decoder_weights()), [5, 9, 5, 9, 9, 5]
    for length in lengths:
        old = weights["head"]
        weights, state, metrics = step(weights, state, {"ids": ids(B, length + 1)})
        assert old.is_deleted()
    return weights, of_decoder(lengths, metrics["loss"])


@kind
def scan_over_micro_batches():
    @jax.jit
    def step(weights, tokens):
        def add(total, part):
            loss, gradients = jax.value_and_grad(decoder)(weights, part)
            return jax.tree.map(jnp.add, total, gradients), loss

        zeros = jax.tree.map(jnp.zeros_like, weights)
        total, losses = jax.lax.scan(add, zeros, tokens.reshape(2, B // 2, -1))
        return descend(weights, total), losses.mean()

    weights, loss = train(step, decoder_weights(), lambda: [ids(B, T + 1)])
    return weights, of_decoder([T] * STEPS, loss)


@kind
def python_loop_over_micro_batches():
    @jax.jit
    def step(weights, x, y):
        a, b = (jax.value_and_grad(mlp)(weights, x[i], y[i]) for i in range(2))
        loss, gradients = jax.tree.map(lambda a, b: (a + b) / 2, a, b)
        return descend(weights, gradients), loss

    weights, loss = train(step, mlp_weights(), lambda: labelled(2, B))
    return weights, of_mlp(2 * B * STEPS, loss)


@kind
def scan_over_whole_steps():
    step = jax.jit(lambda w, *xs: jax.lax.scan(lambda w, xy: stepper(mlp)(w, *xy), w, xs))
    weights, losses = train(step, mlp_weights(), lambda: labelled(5, B))
    return weights, of_mlp(5 * B * STEPS, losses[-1], global_step=5 * STEPS)


@kind
def scan_outside_jit():
    def turn(weights, batch):
        return stepper(mlp)(weights, *batch)

    weights, losses = train(partial(jax.lax.scan, turn), mlp_weights(), lambda: [labelled(5, B)])
    return weights, of_mlp(5 * B * STEPS, losses[-1], global_step=5 * STEPS)


@kind
def batches_drawn_within_the_step():
    text = jnp.asarray(ids(100))

    @jax.jit
    def step(weights, key):
        starts = jax.random.randint(key, (B, 1), 0, 90)
        return stepper(decoder)(weights, text[starts + jnp.arange(T + 1)])

    weights, loss = train(step, decoder_weights(), lambda: [jax.random.key(ids(1)[0])])
    return weights, of_decoder([T] * STEPS, loss)


@kind
def multi_steps():
    optimizer = optax.MultiSteps(optax.adam(0.1), 2)

    @jax.jit
    def step(both, x, y):
        loss, gradients = jax.value_and_grad(mlp)(both[0], x, y)
        updates, state = optimizer.update(gradients, both[1])
        return (optax.apply_updates(both[0], updates), state), loss

    both, loss = train(step, (w := mlp_weights(), optimizer.init(w)), lambda: labelled(B))
    return both, of_mlp(B * STEPS, loss, global_step=int(both[1].gradient_step))


@kind
def update_outside_jit():
    gradient, weights = jax.jit(jax.value_and_grad(mlp)), mlp_weights()
    for _ in range(STEPS):
        loss, gradients = gradient(weights, *labelled(B))
        weights = optax.apply_updates(weights, sgd.update(gradients, sgd.init(weights))[0])
    return weights, of_mlp(B * STEPS, loss)


@kind
def accumulation_with_a_divided_loss_and_a_second_jit():
    gradient = jax.jit(jax.value_and_grad(lambda *arguments: mlp(*arguments) / 4))
    weights, update = mlp_weights(), jax.jit(descend, donate_argnums=0)
    for _ in range(3):
        parts = [gradient(weights, *labelled(B)) for _ in range(4)]
        weights = update(weights, jax.tree.map(lambda *each: sum(each), *parts)[1])
    return weights, of_mlp(12 * B, 4 * parts[-1][0], steps=12, global_step=3)


@kind
def evaluation_by_a_static_argument():
    def either(weights, x, y, trains=True):
        return stepper(mlp)(weights, x, y) if trains else mlp(weights, x, y)

    jax.jit(either)  # with other settings
    step, weights = jax.jit(either, static_argnames="trains"), mlp_weights()
    for _ in range(STEPS):
        weights, loss = step(weights, *labelled(B), trains=True)
        for _ in range(3):
            step(weights, *labelled(B), trains=False).block_until_ready()
    return weights, of_mlp(B * STEPS, loss, evaluated=3 * B * STEPS)


@kind
def a_method_jitted_again_for_larger_batches():
    class Trainer:
        def step(self, weights, x, y):
            return stepper(mlp)(weights, x, y)

    trainer, weights = Trainer(), mlp_weights()
    for rows in (B, 2 * B):
        step = jax.jit(trainer.step)
        gc.collect()
        weights, loss = train(step, weights, partial(labelled, rows))
    return weights, of_mlp(3 * B * STEPS, loss, 2 * STEPS)


@kind
def after_an_export_for_any_batch_size():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"rows, {WIDTH}"), "float32")
    jax.export.export(jax.jit(lambda x, weight: x @ weight))(rows, normal(WIDTH, HIDDEN))
    weights, loss = train(jax.jit(stepper(mlp)), mlp_weights(), lambda: labelled(B))
    return weights, of_mlp(B * STEPS, loss)


@kind
def gradients_of_integers_and_no_loss():
    gradient = jax.jit(jax.grad(lambda _, *given: mlp(*given), (0, 1, 3), allow_int=True))
    weights = mlp_weights()
    for _ in range(STEPS):
        gradients = gradient(1, weights, *labelled(B))
        trainstat.start().flush()  # so that the device is asked while all of them are alive
        weights = descend(weights, gradients[1])
    return weights, of_mlp(B * STEPS, None)


@kind
def a_random_key_returned_last_and_no_loss():
    @jax.jit
    def step(weights, key, x, y):
        return stepper(mlp)(weights, x, y)[0], jax.random.split(key)[0]

    weights, key = mlp_weights(), jax.random.key(0)
    for _ in range(STEPS):
        weights, key = step(weights, key, *labelled(B))
        trainstat.start().flush()
    return weights, of_mlp(B * STEPS, None)


@kind
def compiled_ahead_of_time():
    step = jax.jit(stepper(decoder)).lower(decoder_weights(), ids(B, T + 1)).compile()
    assert type(step) is jax.stages.Compiled
    weights, loss = train(step, decoder_weights(), lambda: [ids(B, T + 1)])
    return weights, of_decoder([T] * STEPS, loss)


@kind
def jitted_anew_at_each_step_with_an_effect():
    def step(weights, x, y):
        jax.debug.callback(lambda: None)
        return stepper(mlp)(weights, x, y)

    weights, loss = train(lambda *given: jax.jit(step)(*given), mlp_weights(), lambda: labelled(B))
    return weights, of_mlp(B * STEPS, loss)


def averaged(loss_of):
    def step(weights, *batch):
        loss, gradients = jax.lax.pmean(jax.value_and_grad(loss_of)(weights, *batch), "data")
        return descend(weights, gradients), loss

    return step


@kind
def shard_map():
    specs = {"in_specs": (P(), P("data")), "out_specs": P()}
    step = jax.jit(jax.shard_map(averaged(decoder), mesh=Mesh(jax.devices(), "data"), **specs))
    weights, loss = train(step, decoder_weights(), lambda: [ids(B, T + 1)])
    return weights, of_decoder([T] * STEPS, loss)


@kind
def shard_map_within_the_loss():
    specs = {"mesh": Mesh(jax.devices(), "data"), "in_specs": (P(), P("data")), "out_specs": P()}
    loss_of = jax.shard_map(lambda w, x: jax.lax.pmean(decoder(w, x), "data"), **specs)
    weights, loss = train(jax.jit(stepper(loss_of)), decoder_weights(), lambda: [ids(B, T + 1)])
    return weights, of_decoder([T] * STEPS, loss)


@kind
def pmap():
    weights = [jnp.stack([each, each]) for each in mlp_weights()]
    weights, loss = train(jax.pmap(averaged(mlp), "data"), weights, lambda: labelled(2, B))
    return weights, of_mlp(2 * B * STEPS, np.asarray(loss)[0])


@kind
def sharded_batches():
    rows = NamedSharding(Mesh(jax.devices(), "data"), P("data"))
    step = jax.jit(stepper(mlp))
    weights, loss = train(step, mlp_weights(), lambda: jax.device_put(labelled(B), rows))
    return weights, of_mlp(B * STEPS, loss)


@kind
def frozen_weights_and_an_adapter():
    def adapted(adapter, frozen, x, y):
        return mlp([frozen[0], frozen[1] + adapter[0] @ adapter[1]], x, y)

    frozen, adapter = mlp_weights(), [normal(HIDDEN, 2), normal(2, CLASSES)]
    adapter, loss = train(jax.jit(stepper(adapted)), adapter, lambda: (frozen, *labelled(B)))
    flops = B * (2 * WIDTH * HIDDEN + 4 * HIDDEN * CLASSES) + 6 * HIDDEN * 2 * CLASSES
    return adapter, of_mlp(B * STEPS, loss, flops=flops * STEPS)


@kind
def one_sample_at_a_time_with_one_hot_ids():
    def single(weights, tokens):
        return cross_entropy(jax.nn.one_hot(tokens, V) @ weights[0] @ weights[1], tokens).mean()

    step = jax.jit(stepper(lambda w, x: jax.vmap(single, (None, 0))(w, x).mean()))
    weights, loss = train(step, [normal(V, D), normal(D, V)], lambda: [ids(B, T)])
    return weights, of_decoder([T] * STEPS, loss, flops=10 * B * T * V * D * STEPS)


@kind
def linen_convolutions():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.Conv(4, (3, 3), padding="VALID")(x / 255))  # 8 by 8
            x = nn.relu(nn.Conv(8, (3, 3), strides=4, feature_group_count=2)(x))  # 2 by 2
            x = nn.relu(nn.Conv(5, (3, 3))(x))
            x = nn.ConvTranspose(2, (3, 3), strides=(2, 2))(x)  # 4 by 4
            return nn.Dense(CLASSES)(x.reshape(len(x), -1))

    @jax.jit
    def step(state, images, y):
        def loss_of(params):
            logits = state.apply_fn(params, images)
            return cross_entropy(logits, y).mean(), (logits.argmax(-1) == y).mean()

        (loss, accuracy), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
        return state.apply_gradients(grads=gradients), (accuracy, loss)

    def batch():
        return ids(B, 10, 10, 3).astype("uint8"), ids(B, below=CLASSES)

    params = jax.jit(Network().init)(jax.random.key(0), batch()[0])
    state = TrainState.create(apply_fn=Network().apply, params=params, tx=sgd)
    state, (_, loss) = train(step, state, batch)
    flops = 4 * 64 * 9 * 3 * 4 + 6 * (4 * 9 * (2 * 8 + 8 * 5 + 5 * 2) + 32 * CLASSES)
    return state.params, of_mlp(B * STEPS, loss, flops=flops * B * STEPS)


@kind
def nnx_jit():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Embed(V, D, rngs=rngs), nnx.Linear(D, V, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def loss_of(model, tokens):
        return cross_entropy(model(tokens), tokens).mean()

    @nnx.jit
    def step(model, optimizer, tokens):
        loss, gradients = nnx.value_and_grad(loss_of)(model, tokens)
        optimizer.update(model, gradients)
        return loss

    losses = [step(model, optimizer, ids(B, T)) for _ in range(STEPS)]
    nnx.jit(loss_of)(model, ids(2, T))
    flops = 6 * B * T * D * V * STEPS
    return nnx.state(model), of_decoder([T] * STEPS, losses[-1], flops=flops, evaluated=2)


def with_a_total(add=jnp.add, start=0, **settings):
    @partial(jax.jit, **settings)
    def step(weights, total, x, y):
        weights, loss = stepper(mlp)(weights, x, y)
        return weights, add(total, loss)

    weights, total = mlp_weights(), jnp.float32(start)
    for _ in range(STEPS):
        before = np.array(total)
        weights, total = step(weights, total, *labelled(B))
    return weights, np.array(total) - before


@kind
def a_running_total_grows_by_the_loss():
    weights, loss = with_a_total()
    return weights, of_mlp(B * STEPS, loss)


@kind
def a_donated_total_tells_nothing():
    return with_a_total(donate_argnums=1)[0], of_mlp(B * STEPS, None)


@kind
def a_huge_total_tells_nothing():
    return with_a_total(start=1e8)[0], of_mlp(B * STEPS, None)


@kind
def a_moving_average_tells_nothing():
    weights, _ = with_a_total(lambda mean, loss: mean + 0.1 * (loss - mean))
    return weights, of_mlp(B * STEPS, None)


@kind
def figures_made_from_the_loss_are_no_loss():
    def loss_of(weights, x, y):
        return mlp(weights, x, y), {"z_loss": jnp.mean((x @ weights[0]) ** 2)}

    @jax.jit
    def step(weights, total, x, y):
        (loss, beside), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights, x, y)
        weighted = loss * (y >= 0).sum()
        made = -10 * jnp.log10(loss), jnp.sqrt(loss), loss * B, weighted, total + weighted
        return descend(weights, gradients), (made, beside)

    weights, _ = train(step, mlp_weights(), lambda: (0.0, *labelled(B)))
    return weights, of_mlp(B * STEPS, None, flops=(6 * WIDTH + 6 * CLASSES) * HIDDEN * B * STEPS)


@kind
def a_sum_over_whole_steps_is_no_loss_but_their_mean_is():
    @jax.jit
    def step(weights, x, y):
        def turn(i, carried):
            weights, loss = stepper(mlp)(carried[0], x[i], y[i])
            return weights, carried[1] + loss

        weights, total = jax.lax.fori_loop(0, 3, turn, (weights, 0.0))
        return weights, (total, total / 3)

    weights, (_, loss) = train(step, mlp_weights(), lambda: labelled(3, B))
    return weights, of_mlp(3 * B * STEPS, loss, global_step=3 * STEPS)


@kind
def the_parts_of_a_loss_before_the_whole():
    def loss_of(weights, x, y):
        return (fit := mlp(weights, x, y)) + 0.5 * fit**2, fit

    @jax.jit
    def step(weights, x, y):
        (loss, fit), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights, x, y)
        return descend(weights, gradients), (fit, loss)

    weights, (_, loss) = train(step, mlp_weights(), lambda: labelled(B))
    return weights, of_mlp(B * STEPS, loss)


@kind
def another_number_is_no_loss():
    def loss_of(weights, x, y):
        logits = jnp.tanh(x @ weights[0]) @ weights[1]
        return cross_entropy(logits, y).mean(), logits.max()

    @jax.jit
    def step(weights, x, y):
        gradients, largest = jax.grad(loss_of, has_aux=True)(weights, x, y)
        return descend(weights, gradients), largest

    return train(step, mlp_weights(), lambda: labelled(B))[0], of_mlp(B * STEPS, None)


@kind
def the_loss_computed_a_second_time():
    step = jax.jit(lambda w, *batch: (descend(w, jax.grad(mlp)(w, *batch)), mlp(w, *batch)))
    weights, loss = train(step, mlp_weights(), lambda: labelled(B))
    return weights, of_mlp(B * STEPS, loss)


@kind
def a_batch_shaped_like_a_weight_and_a_norm_shaped_like_a_key():
    def loss_of(weight, x, key):
        return jnp.mean((x @ weight + jax.random.uniform(key)) ** 2)

    @jax.jit
    def step(weight, x, key):
        loss, gradient = jax.value_and_grad(loss_of)(weight, x, key)
        return weight - 0.1 * gradient, (jnp.linalg.norm(gradient), loss)

    weight, (_, loss) = train(step, normal(B, B), lambda: (normal(B, B), jax.random.key(0)))
    jax.jit(lambda x, weight: (x @ weight).sum())(normal(B, B), weight)
    return weight, of_mlp(B * STEPS, loss, flops=4 * B**3 * STEPS, evaluated=B)


@kind
def weights_in_references():
    @jax.jit
    def step(references, x, y):
        weights, loss = stepper(mlp)([each[...] for each in references], x, y)
        for reference, weight in zip(references, weights, strict=True):
            reference[...] = weight
        return loss

    references = [jax.new_ref(each) for each in mlp_weights()]
    losses = [step(references, *labelled(B)) for _ in range(STEPS)]
    return losses, of_mlp(B * STEPS, losses[-1])


@kind
def flattened_ids():
    def loss_of(weights, tokens):
        return jnp.mean((weights[0][tokens.reshape(-1)] @ weights[1]) ** 2)

    step, weights = jax.jit(stepper(loss_of)), [normal(V, D), normal(D, V)]
    weights, loss = train(step, weights, lambda: [ids(B, T)])
    return weights, of_decoder([T] * STEPS, loss, flops=6 * B * T * D * V * STEPS)


@kind
def an_update_under_a_condition():
    @jax.jit
    def step(weights, x, y):
        loss, gradients = jax.value_and_grad(mlp)(weights, x, y)
        return jax.lax.cond(y[0] > 0, descend, lambda w, _: w, weights, gradients), loss

    weights, loss = train(step, mlp_weights(), lambda: labelled(B))
    return weights, of_mlp(B * STEPS, loss, global_step=None)


@kind
def two_models_in_turn_and_then_the_second_alone():
    first, second = jax.jit(stepper(mlp)), jax.jit(stepper(lambda w, x: jnp.mean((x @ w) ** 2)))
    weights, other = mlp_weights(), normal(WIDTH, 2)
    for _ in range(STEPS):
        weights, _ = first(weights, *labelled(B))
        other, _ = second(other, normal(B, WIDTH))
    other, loss = train(second, other, lambda: [normal(B, WIDTH)])
    flops = of_mlp(B * STEPS, 0)["flops"] + 2 * STEPS * 4 * B * WIDTH * 2
    steps = 2 * STEPS + 1  # the last turn of the second could as well be its first step
    return (weights, other), of_mlp(B * steps, loss, steps, flops=flops)


def attack(weights, x, y, loss_of=mlp):
    return x + 0.1 * jnp.sign(jax.grad(loss_of, 1)(weights, x, y))


@kind
def gradients_of_the_input_are_no_steps():
    saliency = jax.jit(jax.vmap(jax.grad(mlp, 1), (None, 0, 0)))
    step, attacked, weights = jax.jit(stepper(mlp)), jax.jit(attack), mlp_weights()
    for _ in range(STEPS):
        x, y = labelled(B)
        weights, loss = step(weights, attacked(weights, x, y), y)
        saliency(weights, x, y)
    return weights, of_mlp(B * STEPS, loss)


@kind
def an_attack_on_a_trained_linear_model():
    def linear(weight, x, y):
        return cross_entropy(x @ weight, y).mean()

    weight, loss = train(jax.jit(stepper(linear)), normal(WIDTH, CLASSES), lambda: labelled(B))
    jax.jit(partial(attack, loss_of=linear))(weight, *labelled(B))
    return weight, of_mlp(B * STEPS, loss, flops=4 * B * WIDTH * CLASSES * STEPS)


@kind
def an_attack_within_a_step_is_no_update():
    gradient = jax.jit(lambda w, x, y: jax.value_and_grad(mlp)(w, attack(w, x, y), y))
    weights = mlp_weights()
    for _ in range(2):
        parts = [gradient(weights, *labelled(B)) for _ in range(2)]
        weights = descend(weights, parts[0][1])
    flops = B * STEPS * (8 * WIDTH + 10 * CLASSES) * HIDDEN
    return weights, of_mlp(B * STEPS, parts[-1][0], global_step=2, flops=flops)


@kind
def a_prompt_as_long_as_the_batch_is_a_weight():
    def prompted(prompt, frozen, x, y):
        return mlp(frozen, x + prompt, y)

    frozen, step = mlp_weights(), jax.jit(stepper(prompted))
    prompt, loss = train(step, normal(B, WIDTH), lambda: (frozen, *labelled(B, B)))
    flops = 4 * B * B * (WIDTH + CLASSES) * HIDDEN * STEPS
    return prompt, of_mlp(B * STEPS, loss, flops=flops)


def mapped(loss_of):
    def step(weights, *batch):
        each = jax.vmap(lambda *part: jax.value_and_grad(loss_of)(weights, *part))(*batch)
        loss, gradients = jax.tree.map(lambda stack: stack.mean(0), each)
        return descend(weights, gradients), loss

    return jax.jit(step)


@kind
def vmap_over_samples_with_weights_on_the_left():
    def single(weights, x, y):
        return cross_entropy(weights[1] @ jnp.tanh(weights[0] @ x), y)

    weights, loss = train(mapped(single), [w.T for w in mlp_weights()], lambda: labelled(B))
    return weights, of_mlp(B * STEPS, loss)


@kind
def vmap_over_micro_batches_or_sequences():
    weights, loss = train(mapped(jax.jit(mlp)), mlp_weights(), lambda: labelled(2, B))
    return weights, of_mlp(2 * B * STEPS, loss) | {"samples": None}


@kind
def vmap_over_micro_batches_of_tokens():
    weights, loss = train(mapped(decoder), decoder_weights(), lambda: [ids(2, B, T + 1)])
    return weights, of_decoder([T] * STEPS, loss, 2 * B, samples=None)


@kind
def a_gradient_outside_jit():
    weights, loss = train(stepper(jax.jit(mlp)), mlp_weights(), lambda: labelled(B))
    return weights, of_mlp(0, loss, global_step=None, flops=None) | {"samples": None}


@kind
def a_gradient_outside_jit_through_a_scan():
    def loss_of(weight, x):
        return jax.lax.scan(lambda h, _: (h @ weight, None), x, length=2)[0].sum()

    weight, loss = train(stepper(loss_of), normal(WIDTH, WIDTH), lambda: [normal(B, WIDTH)])
    return weight, of_mlp(0, loss, global_step=None, flops=None) | {"samples": None}


@kind
def a_loop_of_unknown_length():
    def loss_of(weights, x, y, turns):
        x = jax.lax.fori_loop(0, turns, lambda _, x: x @ jnp.eye(WIDTH), x)
        return mlp(weights, x, y)

    weights, loss = train(jax.jit(stepper(loss_of)), mlp_weights(), lambda: (*labelled(B), 2))
    return weights, of_mlp(B * STEPS, loss, flops=None)


@kind
def an_opaque_kernel():
    from jax.experimental import pallas

    def double(x, out):
        out[...] = 2 * x[...]

    def loss_of(weights, x, y):
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return mlp(weights, pallas.pallas_call(double, shape, interpret=True)(x), y)

    weights, loss = train(jax.jit(stepper(loss_of)), mlp_weights(), lambda: labelled(B))
    return weights, of_mlp(B * STEPS, loss, flops=None)


def run(name, compilations):
    np.random.seed(0)
    del traces[:], compilations[:]
    with trainstat.start() as exporter:
        weights, expected = jax.block_until_ready(KINDS[name]())
        exporter.flush()
        found = collect().text
    bits = hashlib.sha256(b"".join(np.asarray(w).tobytes() for w in jax.tree.leaves(weights)))
    expected["loss"] = None if expected["loss"] is None else float(expected["loss"])
    same = {"bits": bits.hexdigest(), "traces": len(traces), "compilations": compilations}
    return {"name": name, "same": same, "expected": expected, "found": found}


def main():
    from jax._src import compiler

    compilations, original = [], compiler.compile_or_get_cached

    def noting(backend, module, *args, **kwargs):
        text = module.operation.get_asm(enable_debug_info=True)  # with its source lines
        compilations.append(hashlib.sha256(text.encode()).hexdigest())
        return original(backend, module, *args, **kwargs)

    compiler.compile_or_get_cached = noting
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", 2)
    for name in sys.argv[1:] or KINDS:
        print(json.dumps(run(name, compilations)), flush=True)
    assert "torch" not in sys.modules


if __name__ == "__main__":
    main()
