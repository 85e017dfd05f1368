"""The training steps of `bench_training` in JAX with optax, each one jitted call on one core."""

import functools
import os

os.environ["PJRT_NPROC"] = "1"  # the size of XLA's thread pools
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"

import jax
import jax.numpy as jnp
import optax

from smallops.tuning.timing import statement

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)  # a hand-over to another thread costs more than a small step


def array(tensor):
    return jnp.array(tensor.detach().numpy())


def layers(network):
    return [(array(each.weight.T), array(each.bias)) for each in network[::2]]


def runner(function, *args):
    return statement("f(*args).block_until_ready()", f=jax.jit(function), args=args)


def stepper(step, state, batch):
    """Return a function that makes one step and awaits its losses. The state is updated in its own memory."""
    step, batch, leaves = jax.jit(step, donate_argnums=0), tuple(map(array, batch)), jax.tree.leaves(state)
    state = jax.tree.unflatten(jax.tree.structure(state), map(jnp.copy, leaves))

    def advance():
        nonlocal state
        state, losses = step(state, *batch)
        return losses.block_until_ready()

    return advance


def _apply(network, x, activation):
    for weight, bias in network[:-1]:
        x = activation(x @ weight + bias)
    return x @ network[-1][0] + network[-1][1]


def _descend(optimizer, loss_of, params, moments):
    (loss, extra), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
    updates, moments = optimizer.update(grads, moments, params)
    return optax.apply_updates(params, updates), moments, loss, extra


def ppo(actor, critic, rate, batch):
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate))

    def step(state, obs, action, old_log_prob, advantage, target):
        def loss_of(params):
            log_probs = jax.nn.log_softmax(_apply(params[0], obs, jnp.tanh))
            ratio = jnp.exp(jnp.take_along_axis(log_probs, action[:, None], 1)[:, 0] - old_log_prob)
            scaled = (advantage - advantage.mean()) / (advantage.std(ddof=1) + 1e-8)
            gain = jnp.minimum(ratio * scaled, ratio.clip(0.8, 1.2) * scaled).mean()
            entropy = -(jnp.exp(log_probs) * log_probs).sum(1).mean()
            return 0.5 * ((_apply(params[1], obs, jnp.tanh)[:, 0] - target) ** 2).mean() - gain - 0.01 * entropy, None

        params, moments, loss, _ = _descend(optimizer, loss_of, *state)
        return (params, moments), loss

    params = layers(actor), layers(critic)
    return stepper(step, (params, optimizer.init(params)), batch)


def sac(actor, critics, rate, batch):
    optimizer = optax.adam(rate)
    descend, apply = functools.partial(_descend, optimizer), functools.partial(_apply, activation=jax.nn.relu)

    def act(actor, obs, key):
        mean, log_std = jnp.split(apply(actor, obs), 2, 1)
        log_std, noise = log_std.clip(-5, 2), jax.random.normal(key, mean.shape)
        action = jnp.tanh(mean + jnp.exp(log_std) * noise)
        log_prob = -0.5 * noise**2 - log_std - 0.5 * jnp.log(2 * jnp.pi) - jnp.log(1 - action**2 + 1e-6)
        return action, log_prob.sum(1, keepdims=True)

    def values(critics, obs, action):
        return [apply(each, jnp.concatenate([obs, action], 1)) for each in critics]

    def step(state, obs, action, reward, next_obs):
        (critics, actor, log_alpha), moments, targets, key = state
        (key, *keys), alpha = jax.random.split(key, 3), jnp.exp(log_alpha)
        next_action, next_log_prob = act(actor, next_obs, keys[0])
        goal = reward + 0.99 * (jnp.minimum(*values(targets, next_obs, next_action)) - alpha * next_log_prob)

        def critic_loss(critics):
            return sum(((each - goal) ** 2).mean() for each in values(critics, obs, action)), None

        def actor_loss(actor):
            action, log_prob = act(actor, obs, keys[1])
            return (alpha * log_prob - jnp.minimum(*values(critics, obs, action))).mean(), log_prob

        critics, *first = descend(critic_loss, critics, moments[0])
        actor, *second = descend(actor_loss, actor, moments[1])
        log_alpha, *third = descend(lambda each: (-(each * (second[2] - 1)).mean(), None), log_alpha, moments[2])
        moments, losses, _ = zip(first, second, third, strict=True)
        targets = optax.incremental_update(critics, targets, 0.005)
        return ((critics, actor, log_alpha), moments, targets, key), jnp.stack(losses)

    params = list(map(layers, critics)), layers(actor), jnp.zeros(())
    return stepper(step, (params, tuple(map(optimizer.init, params)), params[0], jax.random.key(0)), batch)
