"""The training of `bench_training` and `bench_numba` in JAX with optax, jitted and on one core."""

import functools
import itertools
import os

os.environ["PJRT_NPROC"] = "1"  # the size of XLA's thread pools
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"

import jax
import jax.numpy as jnp
import optax
import torch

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


def cartpole(example, envs, updates_per_call, seed=0):
    """Return a generator like the example's `train`. Each of its items is for some updates, which are one call."""
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.flatten(optax.adam(example.RATE)))

    def advance(state, age, action, fresh):
        _, speed, angle, spin = state.T
        sin, cos, lever = jnp.sin(angle), jnp.cos(angle), example.POLE_MASS * example.HALF_LENGTH
        push = (jnp.where(action, example.FORCE, -example.FORCE) + lever * spin**2 * sin) / example.TOTAL_MASS
        inertia = example.HALF_LENGTH * (4 / 3 - example.POLE_MASS * cos**2 / example.TOTAL_MASS)
        torque = (example.GRAVITY * sin - cos * push) / inertia
        state += example.TICK * jnp.stack([speed, push - lever * torque * cos / example.TOTAL_MASS, spin, torque], 1)
        has_fallen = (abs(state[:, 0]) > example.MAX_POSITION) | (abs(state[:, 2]) > example.MAX_ANGLE)
        done = has_fallen | (age + 1 >= example.MAX_AGE)
        return jnp.where(done[:, None], fresh, state), jnp.where(done, 0, age + 1), done

    def log_prob_of(log_probs, action):
        return jnp.where(action, log_probs[..., 1], log_probs[..., 0])

    def collect(params, state, age, key):
        def step(carried, noise):
            log_probs = jax.nn.log_softmax(_apply(params[0], carried[0], jnp.tanh))
            action = noise[0] < jnp.exp(log_probs[:, 1])
            *following, done = advance(*carried, action, noise[1])
            return tuple(following), (*carried, action, log_prob_of(log_probs, action), done)

        def estimate(advantage, row):
            advantage = row[0] + example.GAMMA * example.LAMBDA * row[1] * advantage
            return advantage, advantage

        # Drawing for all steps at once is much quicker than splitting a key in each.
        noise = jax.random.uniform(key, (example.STEPS, envs, 5))
        (state, age), rows = jax.lax.scan(step, (state, age), (noise[..., 0], noise[..., 1:] / 10 - 0.05))
        states, ages, actions, log_probs, dones = rows
        values = _apply(params[1], jnp.concatenate([states, state[None]]), jnp.tanh)[..., 0]
        errors = 1 + example.GAMMA * ~dones * values[1:] - values[:-1]
        _, advantages = jax.lax.scan(estimate, jnp.zeros(envs), (errors, ~dones), reverse=True)
        batch = states, actions, log_probs, advantages, advantages + values[:-1]
        return (
            state,
            age,
            [each.reshape(-1, *each.shape[2:]) for each in batch],
            ((ages + 1) * dones).sum(),
            dones.sum(),
        )

    def learn(batch, carried, rows):
        state, action, old_log_prob, advantage, target = (each[rows] for each in batch)

        def loss_of(params):
            log_probs = jax.nn.log_softmax(_apply(params[0], state, jnp.tanh))
            ratio = jnp.exp(log_prob_of(log_probs, action) - old_log_prob)
            scaled = (advantage - advantage.mean()) / (advantage.std(ddof=1) + 1e-8)
            gain = jnp.minimum(ratio * scaled, ratio.clip(1 - example.CLIP, 1 + example.CLIP) * scaled).mean()
            entropy = -(jnp.exp(log_probs) * log_probs).sum(1).mean()
            return 0.5 * ((_apply(params[1], state, jnp.tanh)[:, 0] - target) ** 2).mean() - gain - 0.01 * entropy, None

        return _descend(optimizer, loss_of, *carried)[:2], None

    def update(carried, key):
        learner, state, age = carried
        first, *others = jax.random.split(key, 1 + example.EPOCHS)
        state, age, batch, total, episodes = collect(learner[0], state, age, first)
        orders = jax.vmap(lambda each: jax.random.permutation(each, example.STEPS * envs))(jnp.stack(others))
        minibatches = orders.reshape(example.EPOCHS * example.MINIBATCHES, -1)
        learner, _ = jax.lax.scan(functools.partial(learn, batch), learner, minibatches)
        return (learner, state, age), (total, episodes)

    @functools.partial(jax.jit, donate_argnums=0)
    def run(carried, count):
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), count), updates_per_call)
        carried, (totals, episodes) = jax.lax.scan(update, carried, keys)
        return carried, totals.sum(), episodes.sum()

    torch.manual_seed(seed)
    params = layers(example.network(2)), layers(example.network(1))
    carried = (params, optimizer.init(params)), array(torch.rand(envs, 4) / 10 - 0.05), jnp.zeros(envs, jnp.int32)
    for count in itertools.count():
        carried, total, episodes = run(carried, count)
        yield int(total), int(episodes)
