"""What a model asks of its emissions."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

T = TypeVar("T")
PYTREES: list[type] = []
"""The classes made by `pytree`, which a saved model may hold."""


def assemble(cls: type[T], **fields: Any) -> T:
    """An instance of a frozen dataclass with these fields, without running its constructor's checks."""
    instance = object.__new__(cls)
    vars(instance).update(fields)
    return instance


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree whose constructor runs only when the user calls it.

    Fields are leaves, except those declared with `dataclasses.field(metadata={"static": True})`.
    """
    cls = dataclasses.dataclass(frozen=True, eq=False, init="__init__" not in vars(cls))(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    static = [field.name for field in fields if field.metadata.get("static")]
    dynamic = [field.name for field in fields if field.name not in static]

    def flatten(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in dynamic], tuple(getattr(node, name) for name in static)

    def flatten_with_keys(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        children, rest = flatten(node)
        return list(zip(map(jax.tree_util.GetAttrKey, dynamic), children, strict=True)), rest

    def unflatten(rest: tuple[Any, ...], children: Any) -> T:
        return assemble(cls, **dict(zip(dynamic + static, [*children, *rest], strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    PYTREES.append(cls)
    return cls


class Emissions:
    """K densities over D channels. A subclass is a pytree and needs only `log_density`.

    ```
    @jhmm.emissions.pytree
    class Laplace(jhmm.emissions.Emissions):
        location: jax.Array  # (K,)

        def log_density(self, y):
            return -jnp.abs(y - self.location) - jnp.log(2.0)
    ```

    Each further method unlocks the features that its docstring names.
    """

    handles_gaps: ClassVar[bool] = False
    """Whether `log_density` itself gives 0 where every channel is NaN, which saves a pass over y."""

    @property
    def num_states(self) -> int:
        """K."""
        y = jax.ShapeDtypeStruct((1, self.num_channels or 1), jnp.result_type(float))
        return jax.eval_shape(type(self).log_density, self, y).shape[-1]

    @property
    def num_channels(self) -> int | None:
        """D, or None if any number of columns may be passed on to `log_density`."""
        return None

    def log_density(self, y: Array) -> Array:
        """log f_k(y): `(..., D)` to `(..., K)`. NaN channels are to be marginalised.

        A model deals with steps where every channel is missing, so one channel needs no care.
        """
        raise self._missing("log_density")

    def sample(self, key: Array, states: Array) -> Array:
        """One draw from each state's density: `(...)` to `(..., D)`. For `HMM.sample` and the bootstrap."""
        raise self._missing("sample")

    def cdf(self, y: Array) -> Array:
        """P(Y_d <= y_d | k): `(..., D)` to `(..., K, D)`. For forecast quantiles and residuals."""
        raise self._missing("cdf")

    def survival(self, y: Array) -> Array:
        """P(Y_d > y_d | k). The default cannot resolve less than one rounding error, which caps residuals."""
        cdf = self.cdf(y)
        return jnp.maximum(1 - cdf, jnp.finfo(cdf.dtype).epsneg)

    def mass(self, y: Array) -> Array:
        """P(Y_d = y_d | k): `(..., D)` to `(..., K, D)`, and 0 where the law is continuous."""
        return jnp.zeros_like(self.cdf(y))

    def snap(self, y: Array) -> Array:
        """`y (..., D)` with each value that `cdf` takes for a point mass moved exactly onto it."""
        return y

    def marginal_log_density(self, y: Array) -> Array:
        """Each channel's own log density: `(..., D)` to `(..., K, D)`. For plots."""
        alone = jnp.where(jnp.eye(y.shape[-1], dtype=bool), y[..., None, :], jnp.nan)
        return jnp.swapaxes(self.log_density(alone), -1, -2)

    def statistics(self, y: Array, weights: Array) -> Any:
        """Sums over `y (..., D)` with `weights (..., K)` that add across batches. For EM."""
        raise self._missing("statistics")

    def update(self, statistics: Any) -> Self:
        """The weighted fit from `statistics` that this object computed. For EM."""
        raise self._missing("update")

    def unconstrained(self) -> tuple[Any, Callable[[Any], Self]]:
        """A pytree of free reals, and the map back. By default, every floating-point leaf as it is."""
        pairs, structure = jax.tree.flatten_with_path(self)
        leaves = {jax.tree_util.keystr(path).lstrip("."): leaf for path, leaf in pairs}
        free = {name: x for name, x in leaves.items() if jnp.issubdtype(jnp.result_type(x), jnp.floating)}
        return free, lambda params: jax.tree.unflatten(structure, (leaves | params).values())

    def permute(self, order: Any) -> Self:
        """State k of the result is state `order[k]`. By default, reorders the leaves that start with K."""
        order = order if isinstance(order, jax.core.Tracer) else np.asarray(order)
        return jax.tree.map(lambda x: take(x, order) if np.shape(x)[:1] == order.shape else x, self)

    def check(self, y: np.ndarray, names: tuple[str, ...] | None) -> None:
        """Raise a ValueError, naming column and row, if a host array `(T, D)` leaves a declared support."""

    def _missing(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"this needs a method {method}() on {type(self).__name__}")


def take(array: Any, order: Any, axis: int = 0) -> Any:
    """`array` reordered along `axis`; on the host where possible, so that nothing is compiled."""
    if isinstance(array, jax.core.Tracer) or isinstance(order, jax.core.Tracer):
        return jnp.take(array, order, axis)
    return np.take(np.asarray(array), order, axis)


def locally(method: str, emissions: Emissions, y: Array) -> Array:
    """`emissions.method(y)`, on each device's own steps, so that emissions need know nothing of meshes."""
    sharding = jax.typeof(y).sharding
    spec = PartitionSpec(*sharding.spec[:-1])
    function = getattr(type(emissions), method)
    if any(spec):
        inputs = PartitionSpec(), spec
        function = jax.shard_map(
            function, mesh=sharding.mesh, in_specs=inputs, out_specs=spec, check_vma=False
        )
    return function(emissions, y)


def log_emissions(emissions: Emissions, y: Array) -> Array:
    """`emissions.log_density(y)`, with 0 and no gradient at steps where every channel is missing."""
    if emissions.handles_gaps:
        return locally("log_density", emissions, y)
    missing = jnp.isnan(y).all(axis=-1, keepdims=True)
    # A value from the data stands in, since a constant could lie outside the support.
    stand_in = jax.lax.stop_gradient(jnp.nanmax(y, axis=tuple(range(y.ndim - 1)), keepdims=True))
    return jnp.where(
        missing, 0, locally("log_density", emissions, jnp.where(missing, jnp.nan_to_num(stand_in), y))
    )
