"""Federated averaging, written with the public intrinsics, and its named variants."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypedDict, Unpack

import numpy as np

from beamfed.errors import InputError, check_count, check_not_negative, check_share
from beamfed.features import class_weights
from beamfed.features.by_name import names_its_columns
from beamfed.features.fitted import Features
from beamfed.features.scoring import Measure, check_measures
from beamfed.federated import rounds
from beamfed.federated.aggregations import federated_mean, federated_sum
from beamfed.federated.placed import federated_map, federated_zip
from beamfed.graph import ops, tracing
from beamfed.graph.core import Value
from beamfed.graph.net import Model, Role
from beamfed.graph.types import type_at_server
from beamfed.learning import client_parts as parts
from beamfed.learning import limits, models
from beamfed.learning.aggregators import SecureSum
from beamfed.learning.algorithm import Noising, Program, Scale, select
from beamfed.learning.client_parts.chain import Chain, ClientPart, Setting, checked_chain
from beamfed.learning.client_parts.personal import PERSONAL, personal_evaluation
from beamfed.learning.client_parts.stragglers import USUAL_SPREAD, USUAL_STALENESS
from beamfed.learning.local import GradientStep, LocalTraining, Penalty, Proximal, drifted
from beamfed.learning.optimizers import Optimizer, Sgd, adagrad, adam, sgd, yogi
from beamfed.learning.private_stack import describe_clip, private_stack
from beamfed.learning.rates import start_at_shares, usual_rate, with_default_rate
from beamfed.learning.robust import Robust, robust_rule
from beamfed.learning.stacking import Aggregator, Uploads, aggregate, as_aggregator
from beamfed.learning.task import Task, Weights
from beamfed.learning.watching import watched
from beamfed.records.tensors import Array

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FedAvg:
    """The federated averaging algorithm. `fedavg` creates it, and documents the fields."""

    model: Model
    client: Optimizer
    _automatic_rate: bool  # Whether the clients' rate is a default, to be adjusted to the data.
    server: Optimizer
    aggregators: tuple[Aggregator, ...]
    penalty: Penalty | None
    epochs: int
    batch_size: int
    weighting: str | None
    dropout: float
    freeze: tuple[str, ...]
    loss: Measure | None = None
    metrics: tuple[tuple[str, Measure], ...] = ()
    class_weight: class_weights.ClassWeight | None = None
    local_steps: int | None = None
    train_only: tuple[str, ...] = ()
    client_parts: tuple[ClientPart, ...] = ()
    labelled: ClassVar[bool] = True

    def __post_init__(self) -> None:
        limits.check_within("`epochs`", self.epochs, limits.EPOCHS)
        check_count("`batch_size`", self.batch_size, 0)
        if self.local_steps is not None:
            limits.check_within("`local_steps`", self.local_steps, limits.LOCAL_STEPS)
        check_share("`dropout`", self.dropout)
        if self.weighting not in (None, "examples", "uniform"):
            raise InputError(f"The weighting is 'examples' or 'uniform', not {self.weighting!r}.")
        check_model(self.model)
        for optimizer in (self.client, self.server):
            if not (hasattr(optimizer, "init") and hasattr(optimizer, "step")):
                raise InputError(f"Expected an optimizer such as bf.sgd(0.1), not {optimizer!r}.")

    @property
    def is_personal(self) -> bool:
        """Whether clients keep weights of their own, which evaluation then uses."""
        return any(part.name == PERSONAL for part in self.client_parts)

    def bind(
        self,
        features: Features,
        seed: int,
        noising: Noising | None = None,
        scale: Scale = Scale(),  # noqa: B008 - it is immutable
    ) -> Program:
        """Builds the model for these features, and traces the round and the other computations."""
        scoring = self.loss, dict(self.metrics), self.class_weight
        task = Task.build(self.model, features, seed, self.freeze, *scoring, self.train_only)
        # A private run skips this, because the classes' shares were measured without noise.
        shares = None if noising else start_at_shares(self.model, task)
        weights = task.model.changing
        staying = {name for part in self.client_parts for name in part.stays(task)}
        trainable = {n: weights[n] for n in task.model.names(Role.TRAINABLE) if n not in staying}
        statistics = [name for name in task.model.names(Role.STATISTIC) if name not in staying]
        if not trainable:
            raise InputError("The model has no weight to train: it has none, or all are frozen.")
        if noising and statistics:
            kept = ", ".join(statistics)
            _log.warning("A private run leaves these statistics as they are: %s.", kept)
        size = sum(weight.size for weight in trainable.values())
        stack = self._stack(noising, scale.cohort, size)
        chain = Chain(self.client_parts, Setting(task, trainable, scale, seed))
        state = {
            "weights": weights,
            "optimizer": self.server.init(trainable),
            "aggregators": tuple(part.init(trainable) for part in stack),
            "round": np.int32(0),
            **chain.state,
        }
        state_type = type_at_server(tracing.type_of(state))
        client = self._client_for(task, shares)
        local = LocalTraining(
            task,
            GradientStep(task, client, self.penalty),
            self.epochs,
            self.batch_size,
            self.dropout,
            private=noising is not None,
            most_steps=self.local_steps,
        )
        by_examples = self._weighs_by_examples(noising)

        def next_round(state: Any, *at_clients: Any) -> Any:
            trained = chain.train(local, state, *at_clients)
            found, weight = trained.found, trained.found.examples
            if not by_examples:
                weight = federated_map(lambda examples: ops.minimum(examples, 1), weight)
            uploads = chain.sent(Uploads(found["update"], weight, size), found)
            if noising:
                uploads = uploads.replace(
                    noise_multiplier=noising.multiplier, divisor=float(noising.expected_cohort)
                )
            result = aggregate(stack, list(state.aggregators), uploads)
            counts = federated_sum(found.counts)
            after = federated_map(self._server_step, (state, result.mean, result.state))
            if not noising:  # A private run skips this: its state may depend only on noised values.
                if statistics:
                    after = federated_map(_drifted, (after, federated_mean(found.drift, weight)))
                after = federated_map(_unless_empty, (after, state, counts.examples))
            metrics = {
                "loss": federated_mean(found.loss, found.examples),
                **{name: counts[name] for name in counts.type_signature.member.names},
                **result.metrics,
            }
            *states, more = chain.finish(trained, state, after, result.taps)
            return *states, federated_zip({"train": metrics | more})

        types = rounds.parameter_types(state_type, chain.first_client_state, features.data_type)
        computations = {"next": rounds.traced(next_round, types), **task.computations(state_type)}
        if chain.first_client_state:
            computations[rounds.FIRST_CLIENT_STATE] = chain.first_client_state
        if self.is_personal:
            computations["evaluate"] = personal_evaluation(task, types)
        rate = client.rate if isinstance(client, Sgd) else None
        clip = describe_clip(stack) if noising else ""
        return Program(state, computations, clip, task.model.frozen, rate)

    def check_parts_are_private(self) -> None:
        """Refuses a client part that would void a private run's epsilon."""
        for part in self.client_parts:
            if part.not_private:
                raise InputError(f"Epsilon would not hold, because {part.not_private}.")

    def _stack(self, noising: Noising | None, cohort: int, values: int) -> Sequence[Aggregator]:
        """Returns the aggregators that a round runs: the user's, and those that the run adds."""
        stack: Sequence[Aggregator] = self.aggregators
        for part in self.client_parts:
            stack = part.stacked(stack)
        if noising:
            self.check_parts_are_private()
            return private_stack(stack, noising)
        for rule in stack:
            if isinstance(rule, Robust):
                rule.check(cohort, values)
        return watched(stack)

    def training_alone(self, features: Features, seed: int) -> LocalTraining:
        """Returns the training of a client that works alone, for a study's local baseline."""
        scoring = self.loss, dict(self.metrics), self.class_weight
        task = Task.build(self.model, features, seed, self.freeze, *scoring, self.train_only)
        client = self._client_for(task, start_at_shares(self.model, task))
        step = GradientStep(task, client, self.penalty)
        return LocalTraining(task, step, self.epochs, self.batch_size, 0.0, False, self.local_steps)

    def _client_for(self, task: Task, shares: Array | None) -> Optimizer:
        if self._automatic_rate and isinstance(self.client, Sgd):
            may_damp = not any(part.needs_plain_steps for part in self.client_parts)
            return with_default_rate(self.client, self.model, task, shares, may_damp)
        return self.client

    def _weighs_by_examples(self, noising: Noising | None) -> bool:
        equal = noising or any(isinstance(part, SecureSum) for part in self.aggregators)
        if equal and self.weighting == "examples":
            raise InputError(
                "Privacy and secure sums bound each client's contribution, so clients count "
                "equally. Leave out `weighting='examples'`."
            )
        if self.weighting == "examples" and any(isinstance(a, Robust) for a in self.aggregators):
            raise InputError(
                "An attacker could claim any number of rows, so under a robust rule clients count "
                "equally. Leave out `weighting='examples'`."
            )
        if self.weighting is None and any(p.counts_clients_equally for p in self.client_parts):
            return False
        return not equal and self.weighting != "uniform"

    def _server_step(self, state: Any, mean: Weights, aggregators: Any) -> Any:
        """Returns the next state, after the server's optimizer has applied the mean update."""
        trainable = {name: state["weights"][name] for name in mean}
        optimizer, stepped = self.server.step(state["optimizer"], trainable, mean, state["round"])
        return {
            "weights": {**state["weights"], **stepped},
            "optimizer": optimizer,
            "aggregators": aggregators,
            "round": state["round"] + 1,
        }


def check_model(model: Any) -> None:
    """Raises an InputError unless `model` is a function of (net, x) or of named columns."""
    for name in models.__all__:
        if model is getattr(models, name):
            raise InputError(f"bf.models.{name} makes a model. Call it: bf.models.{name}().")
    if any(kind.__module__.startswith("torch.nn.") for kind in type(model).__mro__):
        raise InputError("The model is a PyTorch module. Give it as bf.from_torch(module).")
    if names_its_columns(model):
        return
    try:
        inspect.signature(model).bind("net", "x")
    except (TypeError, ValueError):
        raise InputError(
            f"A model is a function of (net, x), and {getattr(model, '__name__', model)!r} is not. "
            "Call a built-in one, as in bf.models.mlp(), or write one such as: "
            "def model(net, x): return net.dense(x, net.outputs)"
        ) from None


def as_patterns(given: Sequence[str]) -> tuple[str, ...]:
    """Returns name patterns as a tuple. A single string counts as one pattern."""
    return (given,) if isinstance(given, str) else tuple(given)


def _drifted(state: Any, drift: Weights) -> Any:
    return {**state, "weights": {**state["weights"], **drifted(state["weights"], drift)}}


def _unless_empty(after: Any, before: Any, examples: Value) -> Any:
    """Returns the state `after`, or `before` with the next round number if no example counted.

    Otherwise momentum and weight decay would move the model in an empty round.
    """
    before = {name: before[name] for name in after}
    return {**select(examples > 0, after, before), "round": after["round"]}


def fedavg(
    model: Model,
    *,
    client: Optimizer | None = None,
    server: Optimizer | None = None,
    aggregators: Sequence[Aggregator | Callable[[Any], Any]] = (),
    penalty: Penalty | None = None,
    epochs: int = 1,
    batch_size: int = 10,
    weighting: str | None = None,
    dropout: float = 0.0,
    freeze: Sequence[str] = (),
    train_only: Sequence[str] = (),
    loss: Measure | None = None,
    metrics: Mapping[str, Measure] | None = None,
    class_weight: str | Mapping[Any, float] | None = None,
    local_steps: int | None = None,
    personal: Sequence[str] = (),
    error_feedback: bool = False,
    robust: str | None = None,
    attackers: float = 0.0,
    attack: str | None = None,
    speed_spread: float | None = None,
    deadline: float | None = None,
    client_parts: Sequence[ClientPart] = (),
) -> FedAvg:
    """Returns the federated averaging algorithm, for `bf.train`.

    In each round, the clients of the cohort train on their own rows, and the server's optimizer
    applies the mean of their updates.

    Args:
      model: A function of (net, x), such as `bf.models.mlp()`, or a function of the net and of
        columns by name, such as `model(net, item, price)`.
      client: The clients' optimizer. The default is `bf.sgd()`, whose rate is chosen to suit the
        model and the data.
      server: The server's optimizer. The default is `bf.sgd(1.0)`, which makes the new model the
        mean of the clients' models.
      aggregators: Parts from `bf.aggregators`, or functions of one client's update. They apply from
        left to right.
      penalty: A term to add to a client's loss. It is a function of the client's current weights
        and of the weights with which it started the round.
      epochs: The number of passes that a client makes over its rows in a round.
      batch_size: The number of rows in one step, or 0 for all of a client's rows.
      weighting: How updates are weighted in the mean: `examples`, by the clients' numbers of rows,
        or `uniform`. The default is `examples`, or `uniform` with SCAFFOLD and FedBuff. Privacy,
        secure sums and robust rules always count clients equally.
      dropout: The probability that a client of the cohort fails to report.
      freeze: Name patterns of the weights that must not change.
      train_only: Name patterns of the only weights that may change, such as `["*lora*"]`.
      loss: Replaces the task's loss. It is a function of (outputs, labels) that returns a value for
        each example. If the data has no label, it gets the model's input as the labels.
      metrics: Functions like `loss`, by name. Their means on the test data are reported.
      class_weight: `balanced`, or the weights of some classes, as in {"fraud": 20}. In training, a
        row's loss is multiplied by the weight of its class.
      local_steps: The most steps that a client takes in a round, over all of its epochs.
      personal: Name patterns of the weights that each client keeps for itself.
      error_feedback: Whether each client adds to its update what compression removed from its
        earlier updates.
      robust: A rule that replaces the mean: `median`, `trimmed-mean:SHARE`, `krum:COUNT` or
        `geometric-median`.
      attackers: The share of all clients that carry out the `attack`.
      attack: What the attackers do: `scale:FACTOR`, `label-flip` or `little-is-enough`.
      speed_spread: Gives the clients unequal speeds, and adds a simulated clock to the history. It
        is the standard deviation of the logarithm of a client's speed.
      deadline: The simulated seconds after which a round goes on without its slower clients.
      client_parts: Parts from `bf.client_parts`. `personal`, `error_feedback`, `attackers`,
        `speed_spread` and `deadline` are shortcuts that add such parts.
    """
    stack = list(aggregators) if isinstance(aggregators, Sequence) else [aggregators]
    if robust and any(isinstance(part, SecureSum) for part in stack):
        raise InputError("`robust` needs each client's update, which `secure_sum` would hide.")
    if robust:
        stack.append(robust_rule(robust))
    chain = [*client_parts, *_attack(attackers, attack)]
    if personal:
        chain.append(parts.personal_layers(personal))
    if error_feedback:
        chain.append(parts.error_feedback())
    if speed_spread is not None or deadline is not None:
        spread = USUAL_SPREAD if speed_spread is None else speed_spread
        chain.append(parts.speeds(speed_spread=spread, deadline=deadline))
    check_measures(loss, metrics or {})
    client = sgd() if client is None else client
    automatic_rate = False
    if isinstance(client, Sgd) and client.rate is None:
        client, automatic_rate = replace(client, rate=usual_rate(model)), True
    return FedAvg(
        model,
        client,
        automatic_rate,
        sgd(1.0) if server is None else server,
        tuple(map(as_aggregator, stack)),
        penalty,
        epochs,
        batch_size,
        weighting,
        dropout,
        as_patterns(freeze),
        loss,
        tuple((metrics or {}).items()),
        class_weights.checked(class_weight),
        local_steps,
        as_patterns(train_only),
        checked_chain(chain),
    )


def _attack(share: float, attack: str | None) -> list[ClientPart]:
    if bool(share) != bool(attack):
        raise InputError("`attackers` and `attack` go together. Give both, or neither.")
    return [parts.attackers(share, attack)] if attack else []


class Options(TypedDict, total=False):
    """The arguments of `fedavg`, which its variants pass on."""

    client: Optimizer | None
    server: Optimizer | None
    aggregators: Sequence[Aggregator | Callable[[Any], Any]]
    penalty: Penalty | None
    epochs: int
    batch_size: int
    weighting: str | None
    dropout: float
    freeze: Sequence[str]
    train_only: Sequence[str]
    loss: Measure | None
    metrics: Mapping[str, Measure] | None
    class_weight: str | Mapping[Any, float] | None
    local_steps: int | None
    personal: Sequence[str]
    error_feedback: bool
    robust: str | None
    attackers: float
    attack: str | None
    speed_spread: float | None
    deadline: float | None
    client_parts: Sequence[ClientPart]


def fedsgd(model: Model, **settings: Unpack[Options]) -> FedAvg:
    """Returns `fedavg` in which each client takes a single step, on all of its rows."""
    if fixed := sorted(settings.keys() & {"epochs", "batch_size", "local_steps"}):
        raise InputError(
            f"fedsgd takes one step on all of a client's rows. To set {fixed[0]}, use bf.fedavg."
        )
    return fedavg(model, **(Options(epochs=1, batch_size=0) | settings))


def fedprox(model: Model, *, mu: float = 0.01, **settings: Unpack[Options]) -> FedAvg:
    """Returns FedProx: `fedavg` with a penalty that keeps clients near the server's weights.

    The penalty is `mu / 2` times the squared distance between a client's weights and the server's.
    """
    check_not_negative("`mu`", mu)
    if "penalty" in settings:
        raise InputError("fedprox has a penalty of its own. To use another, call bf.fedavg.")
    return fedavg(model, **(Options(penalty=Proximal(mu) if mu else None) | settings))


def fedavgm(model: Model, **settings: Unpack[Options]) -> FedAvg:
    """Returns `fedavg` with momentum at the server, by default `sgd(1.0, momentum=0.9)`."""
    return fedavg(model, **(Options(server=sgd(1.0, momentum=0.9)) | settings))


def fedadam(model: Model, **settings: Unpack[Options]) -> FedAvg:
    """Returns `fedavg` with Adam at the server, by default `adam(0.01)`."""
    return fedavg(model, **(Options(server=adam(0.01)) | settings))


def fedyogi(model: Model, **settings: Unpack[Options]) -> FedAvg:
    """Returns `fedavg` with Yogi at the server, by default `yogi(0.01)`."""
    return fedavg(model, **(Options(server=yogi(0.01)) | settings))


def fedadagrad(model: Model, **settings: Unpack[Options]) -> FedAvg:
    """Returns `fedavg` with Adagrad at the server, by default `adagrad(0.03)`."""
    return fedavg(model, **(Options(server=adagrad(0.03)) | settings))


def scaffold(model: Model, **settings: Unpack[Options]) -> FedAvg:
    """Returns SCAFFOLD: `fedavg` in which control variates correct each client's drift.

    The clients must use plain SGD. They count equally by default.
    """
    return _fedavg_with_part(parts.control_variates(), model, settings)


def ditto(model: Model, *, mu: float = 0.1, **settings: Unpack[Options]) -> FedAvg:
    """Returns Ditto: `fedavg` in which each client also trains a personal model.

    The personal model's loss gains `mu / 2` times its squared distance from the shared model.
    """
    return _fedavg_with_part(parts.personal_model(mu=mu), model, settings)


def fedbuff(
    model: Model,
    *,
    concurrency: int | None = None,
    max_staleness: int = USUAL_STALENESS,
    **settings: Unpack[Options],
) -> FedAvg:
    """Returns FedBuff: `fedavg` in which the server does not wait for slow clients.

    Time is simulated. `bf.client_parts.buffered` describes `concurrency` and `max_staleness`.
    """
    if settings.get("deadline") is not None:
        raise InputError("FedBuff waits for no client, so it takes no `deadline`.")
    spread = settings.pop("speed_spread", None)
    part = parts.buffered(
        speed_spread=USUAL_SPREAD if spread is None else spread,
        concurrency=concurrency,
        max_staleness=max_staleness,
    )
    return _fedavg_with_part(part, model, settings)


def _fedavg_with_part(part: ClientPart, model: Model, settings: Options) -> FedAvg:
    chain = [*settings.get("client_parts", ()), part]
    return fedavg(model, **(settings | Options(client_parts=chain)))
