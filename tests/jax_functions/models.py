"""Four small models as JAX's users write them, each with bugs to plant.

A model takes a float type, a data seed and the name of a bug, and gives a function and its arguments.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax


def _normal(rng, dtype, *shape):
    return jnp.asarray(rng.standard_normal(shape), dtype)


def _weights(module, rng, dtype, *inputs):
    """Random weights of the usual size. Flax's own initialisers take long to compile."""

    def drawn(path, leaf):
        size = 0.1 if leaf.ndim == 1 else np.prod(leaf.shape[:-1]) ** -0.5
        return jnp.asarray(size * rng.standard_normal(leaf.shape) + (path[-1].key == "scale"), dtype)

    return jax.tree.map_with_path(drawn, jax.eval_shape(module.init, jax.random.key(0), *inputs))


class ActorCritic(nn.Module):
    states: int
    width: int

    @nn.compact
    def __call__(self, cells, features):
        x = jnp.concatenate([nn.Embed(self.states, 8)(cells), features], -1)
        x = nn.tanh(nn.Dense(self.width)(nn.tanh(nn.Dense(self.width)(x))))
        return nn.Dense(4)(x), nn.Dense(1)(x)[..., 0]


def actor_critic(dtype, seed=0, bug=None, steps=8, worlds=8, width=16, states=10):
    """One update of PPO, with generalised advantages, clipped gradients and Adam."""
    rng, net = np.random.default_rng(seed), ActorCritic(states, width)
    batch = {
        "cells": rng.integers(0, states, (steps, worlds)),
        "features": _normal(rng, dtype, steps, worlds, 6),
        "actions": rng.integers(0, 4, (steps, worlds)),
        "rewards": _normal(rng, dtype, steps, worlds),
        "values": _normal(rng, dtype, steps + 1, worlds) / 2,
        "done": rng.random((steps, worlds)) < 0.15,
        "log_probs": _normal(rng, dtype, steps, worlds) / 4 - 1.4,
    }
    params = _weights(net, rng, dtype, batch["cells"], batch["features"])
    clipping = optax.clip_by_global_norm(1e9 if bug == "no gradient clipping" else 0.25)
    optimiser = optax.chain(clipping, optax.adam(3e-3, b1=0.8 if bug == "Adam's b1" else 0.9, eps=1e-5))

    def advantages_of(batch):
        def back(later, now):
            reward, value, next_value, done = now
            going = 1 if bug == "episodes run on" else 1 - done.astype(dtype)
            advantage = reward + 0.99 * going * next_value - value + 0.99 * 0.95 * going * later
            return advantage, advantage

        values = batch["values"]
        rows = batch["rewards"], values[:-1], values[:-1] if bug == "values off by one" else values[1:], batch["done"]
        return jax.lax.scan(back, jnp.zeros_like(values[0]), rows, reverse=bug != "scan runs forward")[1]

    def loss_of(params, batch, advantages):
        logits, values = net.apply(params, batch["cells"], batch["features"])
        log_probs = jax.nn.log_softmax(logits, axis=0 if bug == "softmax's axis" else -1)
        ratio = jnp.exp(jnp.take_along_axis(log_probs, batch["actions"][..., None], -1)[..., 0] - batch["log_probs"])
        scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        clipped = ratio if bug == "no ratio clipping" else jnp.clip(ratio, 0.8, 1.2)
        policy = -jnp.minimum(ratio * scaled, clipped * scaled).mean()
        critic = jnp.square(values - advantages - batch["values"][:-1]).mean()
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1).mean()
        sign = -1 if bug == "entropy's sign" else 1
        return policy + (1.0 if bug == "critic's weight" else 0.5) * critic - sign * 0.05 * entropy

    def update(params, state, batch):
        loss, grads = jax.value_and_grad(loss_of)(params, batch, advantages_of(batch))
        changes, state = optimiser.update(grads, state, params)
        return optax.apply_updates(params, changes), state, loss

    return update, (params, optimiser.init(params), batch)


def graph_network(dtype, seed=0, bug=None, nodes=24, edges=96, width=8):
    """The loss and gradients of two rounds of message passing, with attention over each node's edges."""
    rng = np.random.default_rng(seed)
    senders, receivers = rng.integers(0, nodes, (2, edges))
    layer = {"message": (2 * width, width), "score": (width,), "update": (2 * width, width)}
    params = [{name: _normal(rng, dtype, *shape) / shape[0] ** 0.5 for name, shape in layer.items()} for _ in range(2)]

    def loss_of(params, x, senders, receivers, targets):
        if bug == "edges reversed":
            senders, receivers = receivers, senders
        if bug == "last edge lost":
            senders, receivers = senders[:-1], receivers[:-1]
        for weights in params[:1] * 2 if bug == "shared weights" else params:
            sent = jax.lax.stop_gradient(x) if bug == "stopped gradient" else x
            messages = jax.nn.silu(jnp.concatenate([sent[senders], x[receivers]], -1) @ weights["message"])
            scores = jnp.exp(messages @ weights["score"])
            totals = jax.ops.segment_sum(scores, senders if bug == "wrong segments" else receivers, nodes)
            messages = messages * (scores / (totals[receivers] + 1e-2))[:, None]
            if bug == "set for add":
                gathered = jnp.zeros_like(x).at[receivers].set(messages)
            else:
                gathered = jax.ops.segment_sum(messages, receivers, nodes)
            change = jnp.tanh(jnp.concatenate([x, gathered], -1) @ weights["update"])
            x = change if bug == "no residual" else x + change
        errors = jnp.square(x - targets)
        return errors.sum() / (errors.size - width) if bug == "divided by n - 1" else errors.mean()

    x, targets = _normal(rng, dtype, nodes, width), _normal(rng, dtype, nodes, width)
    return jax.value_and_grad(loss_of), (params, x, senders, receivers, targets)


class Block(nn.Module):
    bug: str | None

    @nn.compact
    def __call__(self, x):
        bug, (length, width) = self.bug, x.shape[-2:]
        normed = nn.LayerNorm(epsilon=0.1 if bug == "large epsilon" else 1e-6)(x)
        q, k, v = jnp.split(nn.Dense(3 * width)(normed).reshape(len(x), length, 2, -1), 3, -1)
        q, k = (k, q) if bug == "queries for keys" else (q, k)
        scale = {"no scale": 1, "scale by the width": width**-0.5}.get(bug, q.shape[-1] ** -0.5)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale
        mask = np.tri(length, k={"mask off by one": 1, "no mask": length}.get(bug, 0), dtype=bool)
        weights = jax.nn.softmax(jnp.where(mask, scores, -1e9), axis=-2 if bug == "softmax's axis" else -1)
        mixed = jnp.einsum("bhqk,bkhd->bhqd" if bug == "heads scrambled" else "bhqk,bkhd->bqhd", weights, v)
        x = x + nn.Dense(width)(mixed.reshape(x.shape))
        activation = nn.relu if bug == "relu for gelu" else nn.gelu
        return x + nn.Dense(width)(activation(nn.Dense(2 * width)(nn.LayerNorm()(x))))


def attention(dtype, seed=0, bug=None, length=8, width=16):
    """A causal transformer block's output, and its gradients."""
    rng, block = np.random.default_rng(seed), Block(bug)
    x, upstream = _normal(rng, dtype, 2, length, width), _normal(rng, dtype, 2, length, width)

    def both_ways(params, x, upstream):
        y, back = jax.vjp(block.apply, params, x)
        return {"output": y, "gradients": back(upstream)}

    return both_ways, (_weights(block, rng, dtype, x), x, upstream)


class Convolutional(nn.Module):
    bug: str | None

    @nn.compact
    def __call__(self, x):
        bug = self.bug
        x = x.swapaxes(1, 2) if bug == "image transposed" else x
        x = nn.relu(nn.Conv(4, (3, 3), padding="CIRCULAR" if bug == "circular padding" else "SAME")(x))
        pool = nn.avg_pool if bug == "average for maximum" else nn.max_pool
        x = pool(x, (2, 2) if bug == "small window" else (3, 3), (2, 2), "SAME")
        x = nn.Conv(6, (3, 3), kernel_dilation=2 if bug == "dilated" else 1)(x)
        x = nn.leaky_relu(x, 0.2) if bug == "leaky relu" else nn.relu(x)
        x = nn.avg_pool(x, (2, 2), (2, 2))
        x = x.transpose(0, 3, 1, 2) if bug == "channels first" else x
        return nn.Dense(5)(x.reshape(len(x), -1))


def cnn(dtype, seed=0, bug=None, batch=4, side=8):
    """A classifier's loss, logits and gradients. Its first pooling has windows that overlap."""
    rng, net = np.random.default_rng(seed), Convolutional(bug)
    images, labels = _normal(rng, dtype, batch, side, side, 2), rng.integers(0, 5, batch)

    def loss_of(params, images, labels):
        logits = net.apply(params, images)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, (labels + (bug == "labels off by one")) % 5)
        return losses.sum() if bug == "sum for mean" else losses.mean(), logits

    return jax.value_and_grad(loss_of, has_aux=True), (_weights(net, rng, dtype, images), images, labels)


BUGS = {
    actor_critic: (
        "no gradient clipping", "Adam's b1", "episodes run on", "values off by one", "scan runs forward",
        "softmax's axis", "no ratio clipping", "entropy's sign", "critic's weight",
    ),
    graph_network: (
        "edges reversed", "last edge lost", "shared weights", "stopped gradient", "wrong segments", "set for add",
        "no residual", "divided by n - 1",
    ),
    attention: (
        "large epsilon", "queries for keys", "no scale", "scale by the width", "mask off by one", "no mask",
        "softmax's axis", "heads scrambled", "relu for gelu",
    ),
    cnn: (
        "image transposed", "circular padding", "leaky relu", "average for maximum", "small window", "dilated",
        "channels first", "labels off by one", "sum for mean",
    ),
}  # fmt: skip


def real_result(model, dtype, seed=0, bug=None):
    function, args = model(dtype, seed, bug)
    return jax.jit(function)(*args)
