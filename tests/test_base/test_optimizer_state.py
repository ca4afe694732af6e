"""Telling an optimizer's state from a model's weights."""

import pytest

from pthrs._base.optimizer_state import find_optimizer_state

WEIGHTS = ["model.fc.weight", "model.fc.bias", "state_dict.pos_embed", "state.model.w"]


@pytest.mark.parametrize(
    "state",
    [
        ["state.0.step", "state.0.exp_avg", "state.1.anything"],
        ["state.0.velocity"],
        ["adam_g.state.0.exp_avg", "adam_g.state.0.z"],
        ["opt.state.3.sum", "opt.state.3.step"],
        ["opt_g.state.0.m", "gen_opt.state.0.v"],
        ["solver.state.0.d", "solver.state.0.prev_flat_grad"],
        ["optimizer_states.0.state.0.momentum_buffer", "optimizer_states.1.state.0.lr"],
        ["optimizerD.param_groups.0.lr"],
        ["app.optim.state.fc.weight.velocity"],
        ["adamw.state.layers.0.weight.exp_avg", "adamw.state.layers.0.weight.step"],
        ["state.optimizers.Lion.state.fc.weight.exp_avg"],
        ["optimizer_state_dict.single_partition_of_fp32_groups.0"],
        ["optimizer.fp32_groups_flat.0", "optimizer.fp32_from_fp16_params.0.1"],
        ["optimizer.state.exp_avg_sq.decoder.fc.weight", "optimizer.state.param.decoder.fc.weight"],
        ["o.state.0.__bnb_optimizer_quant_state__.absmax1", "o.state.0.step"],
        ["o.state.0.state1", "o.state.0.qmap1"],
        ["opt_state.0.mu.dense.bias"],
        ["exp_avg.fc.weight", "exp_avg_sq.fc.weight"],
    ],
    ids=lambda state: state[0],
)
def test_the_usual_forms(state):
    assert find_optimizer_state([*WEIGHTS, *state]) == state


@pytest.mark.parametrize(
    "names",
    [
        ["state.0.weight", "state.0.bias", "state.1.running_var"],
        ["rnn.state.0.weight_ih_l0", "rnn.state.0.step"],
        ["encoder.state.0.gamma"],
        ["state.model.fc.weight", "state.trainer.step", "state.step"],
        ["opt_model.decoder.embed.weight", "opt_proj.weight", "opt.pos_embed"],
        ["optimizer.lstm.weight_hh_l0", "optimizer.gain"],
        ["optimized_head.kernel", "optimal_transport.eps", "optimus.table"],
        ["norm.exp_avg", "queue.momentum_buffer", "hidden_state.0.step"],
        ["optimizer.param_groups.0.params.0"],
    ],
    ids=lambda names: names[0],
)
def test_a_models_own_tensors(names):
    assert find_optimizer_state(names) == []
