"""The device: preparing tapes, running them, and their derivatives."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pennylane as qml
import torch
from pennylane.devices import Device, ExecutionConfig, modifiers, preprocess

from bridge import ext
from dialects.quantum.pennylane import measurements
from dialects.quantum.pennylane.translation import Translator, is_supported

ext.hide_frames(qml.__path__[0])


def _first(results: Sequence[Any]) -> Any:
    return results[0]


@qml.transform
def _resolve_if_needed(circuit: Any, wires: Any) -> Any:
    if qml.allocation.Allocate not in map(type, circuit.operations):
        return [circuit], _first
    return preprocess.device_resolve_dynamic_wires(circuit, wires=wires, allow_resets=False)


@qml.transform
def _defer_if_needed(circuit: Any, postselect_mode: Any) -> Any:
    """With shots, measurements on the way are drawn for each shot. Exact results need them deferred."""
    if circuit.shots and postselect_mode != "fill-shots":
        is_dynamic = any(isinstance(op, qml.ops.MidMeasure) for op in circuit.operations)
        return qml.transforms.broadcast_expand(circuit) if is_dynamic and circuit.batch_size else ([circuit], _first)
    return qml.defer_measurements(circuit)


@qml.transform
def _split_if_needed(circuit: Any) -> Any:
    """Leave only measurements that one run gives."""
    means = [x.obs for x in circuit.measurements if type(x) is qml.measurements.ExpectationMP and x.obs is not None]
    if not circuit.shots:
        has_mixed_sum = any(isinstance(obs, qml.ops.Sum) and obs.pauli_rep is None for obs in means)
        return qml.transforms.split_to_single_terms(circuit) if has_mixed_sum else ([circuit], _first)
    if measurements.is_estimated(circuit) or (len(circuit.measurements) == 1 and not means):
        return [circuit], _first
    return qml.transforms.split_non_commuting(circuit)


@qml.transform
def _expand_observables(circuit: Any) -> Any:
    """A register's batch reaches its gates, and PennyLane's own tapes serve for a batch of observables."""
    is_batched = any(x.obs is not None and x.obs.pauli_rep is None and x.obs.batch_size for x in circuit.measurements)
    return qml.transforms.broadcast_expand(circuit) if is_batched else ([circuit], _first)


@qml.transform
def _expand_trained_batches(circuit: Any) -> Any:
    """PennyLane can multiply by a Jacobian only where each parameter is one number."""
    is_batched = circuit.batch_size and any(map(qml.math.ndim, circuit.get_parameters()))
    return qml.transforms.broadcast_expand(circuit) if is_batched else ([circuit], _first)


def _one_or_all(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


def _to_numpy(result: Any) -> Any:
    return ext.pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().resolve_conj().numpy()[()], result)


@modifiers.simulator_tracking
@modifiers.single_tape_support
class HloQubit(Device):
    """Runs PennyLane's circuits on the `cpu` target, with one compiled program for each circuit structure.

    `seed` is anything that NumPy's `default_rng` takes, or `"global"` to draw one from NumPy's own generator.
    """

    def __init__(self, wires: Any = None, shots: Any = None, seed: Any = "global") -> None:
        super().__init__(wires=wires, shots=shots)
        self._random = np.random.default_rng(np.random.randint(2**31) if isinstance(seed, str) else seed)

    @property
    def name(self) -> str:
        return "hlo.qubit"

    def supports_derivatives(self, execution_config: Any = None, circuit: Any = None) -> bool:
        if execution_config is None:
            return True
        measured = circuit.measurements if circuit is not None else ()
        is_complex = any(isinstance(wanted, qml.measurements.StateMP) for wanted in measured)
        known = ("best", "backprop") if is_complex else ("best", "backprop", "adjoint", "device")
        return (circuit is None or not circuit.shots) and execution_config.gradient_method in known

    supports_vjp = supports_derivatives

    def setup_execution_config(self, config: Any = None, circuit: Any = None) -> Any:
        """With backprop, the framework differentiates the compiled program, whose gradient is the adjoint method."""
        config = config or ExecutionConfig()
        # That spares PennyLane's own work on each parameter, so it serves "adjoint" too unless details are asked for.
        has_details = config.use_device_jacobian_product or config.grad_on_execution in (True, False)
        is_plain = config.gradient_method == "adjoint" and config.interface.value != "numpy" and not has_details
        method = "backprop" if config.gradient_method == "best" or is_plain else config.gradient_method
        is_adjoint = method in ("adjoint", "device")
        defaults = {
            "use_device_gradient": is_adjoint or method == "backprop",
            "use_device_jacobian_product": False,
            "grad_on_execution": is_adjoint,
        }
        chosen = {key: value for key, value in defaults.items() if getattr(config, key) is None}
        return dataclasses.replace(config, gradient_method=method, **chosen)

    def preprocess_transforms(self, execution_config: Any = None) -> Any:
        config, pipeline = execution_config or ExecutionConfig(), qml.CompilePipeline()
        pipeline.add_transform(_resolve_if_needed, self.wires)
        pipeline.add_transform(preprocess.validate_device_wires, self.wires, name=self.name)
        pipeline.add_transform(_defer_if_needed, config.mcm_config.postselect_mode)
        pipeline.add_transform(preprocess.decompose, is_supported, name=self.name)
        pipeline.add_transform(preprocess.validate_measurements, name=self.name)
        pipeline.add_transform(_expand_observables)
        pipeline.add_transform(_split_if_needed)
        if config.gradient_method in ("adjoint", "device") and not config.use_device_jacobian_product:
            pipeline.add_transform(_expand_trained_batches)
        return pipeline

    def _labels(self, circuit: Any) -> list[Any]:
        """Only the wires that it uses. Numbers keep their order, since the methods and the strings like neighbours."""
        labels = list(circuit.wires) or [0]
        if self.wires:
            return sorted(labels, key=lambda x: self.wires.index(x) if x in self.wires else len(self.wires))
        return sorted(labels) if set(labels) == set(range(len(labels))) else labels

    def _results(self, circuit: Any) -> Any:
        tape = Translator(circuit, self._labels(circuit))
        if not circuit.shots:
            return _one_or_all(measurements.exact_results(tape, circuit.measurements)) if circuit.measurements else ()
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(int(self._random.integers(2**63)))
            results = [_one_or_all(each) for each in _to_numpy(measurements.sampled_results(tape, circuit))]
        return tuple(results) if circuit.shots.has_partitioned_shots else results[0]

    def execute(self, circuits: Any, execution_config: Any = None) -> Any:
        results = tuple(map(self._results, circuits))
        config = execution_config or ExecutionConfig()
        keeps_tensors = config.interface is qml.math.Interface.TORCH and config.gradient_method == "backprop"
        return results if keeps_tensors else _to_numpy(results)

    def _tracked(self, circuit: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The results as functions of the trainable parameters, and those."""
        given = map(qml.math.toarray, circuit.get_parameters())
        leaves = [torch.tensor(x, dtype=torch.complex128 if np.iscomplexobj(x) else torch.float64) for x in given]
        with torch.enable_grad():
            bound = circuit.bind_new_parameters([x.requires_grad_() for x in leaves], circuit.trainable_params)
            results = self._results(bound)
        return list(results) if isinstance(results, tuple) else [results], leaves

    @staticmethod
    def _pullback(results: Sequence[Any], leaves: Sequence[Any], cotangents: Sequence[Any]) -> list[torch.Tensor]:
        pairs = [(y, dy) for y, dy in zip(results, cotangents, strict=True) if y.requires_grad]
        if not pairs:
            return list(map(torch.zeros_like, leaves))
        ys, dys = zip(*pairs, strict=True)
        return list(torch.autograd.grad(ys, leaves, dys, retain_graph=True, materialize_grads=True))

    def _jacobian(self, result: torch.Tensor, leaves: Sequence[torch.Tensor]) -> Any:
        places = torch.arange(result.numel()).reshape(result.shape)
        units = ((places == place).to(result.dtype) for place in range(result.numel() if leaves else 0))
        rows = [self._pullback([result], leaves, [unit]) for unit in units]
        columns = (
            rows[0]
            if rows and not result.ndim
            else [torch.stack(each).unflatten(0, result.shape) for each in zip(*rows, strict=True)]
        )
        return _one_or_all(columns)

    def execute_and_compute_derivatives(self, circuits: Any, execution_config: Any = None) -> Any:
        runs = list(map(self._tracked, circuits))
        values = tuple(_one_or_all(results) for results, _ in runs)
        return _to_numpy((values, tuple(_one_or_all([self._jacobian(y, xs) for y in ys]) for ys, xs in runs)))

    def compute_derivatives(self, circuits: Any, execution_config: Any = None) -> Any:
        runs = map(self._tracked, circuits)
        return _to_numpy(tuple(_one_or_all([self._jacobian(y, xs) for y in ys]) for ys, xs in runs))

    def compute_vjp(self, circuits: Any, cotangents: Any, execution_config: Any = None) -> Any:
        products = []
        for circuit, given in zip(circuits, cotangents, strict=True):
            results, leaves = self._tracked(circuit)
            parts = [torch.tensor(np.array(x), dtype=torch.float64) for x in (given if len(results) > 1 else [given])]
            parts = [part.reshape(result.shape) for part, result in zip(parts, results, strict=True)]
            products.append(tuple(self._pullback(results, leaves, parts)))
        return _to_numpy(tuple(products))
