import json

import pytest

from reeltrain.core.errors import ReeltrainError
from tests.migrate.setups import EASYANIMATE, OPEN_SORA, assert_has, imported

TRAIN = f"{OPEN_SORA} --train_batch_size 3 --gradient_accumulation_steps 2"


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("accelerate launch --multi_gpu --num_processes=8 --num_machines 2", 8),
        ("python -m accelerate.commands.launch --num-processes 4", 4),
        ("accelerate launch --gpu_ids 0,1,2", 3),
        ("CUDA_VISIBLE_DEVICES=0,1 accelerate launch", 2),
        ("torchrun --nnodes=2 --nproc_per_node=4 --master_port 1234", 8),
        ("export CUDA_VISIBLE_DEVICES=0,1,2\nnohup torchrun --nproc-per-node gpu", 3),
        ("N=2; python3 -u -m torch.distributed.launch --nproc_per_node $((N * 2))", 4),
        ("deepspeed --num_gpus 4 --num_nodes 3", 12),
        ("deepspeed --include a:0,1@b:2", 3),
        ("mpirun -np 6 python", 6),
        ("#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=8\nsrun python", 16),
        ("#SBATCH -N 3\n#SBATCH --gres=gpu:a100:4\nsrun torchrun --nnodes $SLURM_NNODES --nproc_per_node 4", 12),
        ("python", None),
        ("accelerate launch", None),
        ("CUDA_VISIBLE_DEVICES=0,1 accelerate launch --config_file lost.yaml", None),
        ("CUDA_VISIBLE_DEVICES=0,1 accelerate launch --num_processes $WORLD", None),
        ("torchrun --nnodes 1:4 --nproc_per_node 8", None),
        ("torchrun --nproc_per_node $(nvidia-smi -L | wc -l)", None),
        ("deepspeed --hostfile hosts --num_gpus 8", None),
    ],
)
def test_the_batch_size_becomes_global(tmp_path, launcher, ranks):
    recipe, notes = imported(tmp_path, f"{launcher} {TRAIN}")
    assert recipe["train.batch_size"] == 6 * (ranks or 1)
    assert ("--ranks" in notes) == (ranks is None)


def test_ranks_replaces_the_count(tmp_path):
    recipe, notes = imported(tmp_path, f"torchrun --nproc_per_node 2 --master_port 1 {TRAIN}", ranks=5)
    assert recipe["train.batch_size"] == 30
    assert "replaces" in notes
    assert "--master_port" in notes


def test_a_command_inside_a_string_is_found(tmp_path):
    script = f'CMD="torchrun --nproc_per_node 4 {TRAIN}"\necho $CMD\nsrun --label bash -c "$CMD"'
    recipe, notes = imported(tmp_path, script)
    assert recipe["train.batch_size"] == 24
    assert "--command" not in notes


def test_a_sequence_group_counts_once(tmp_path):
    script = f"torchrun --nproc_per_node 8 {TRAIN} --sp_size 4 --train_sp_batch_size 2"
    assert_has(imported(tmp_path, script)[0], {"train.batch_size": 8, "parallel.sequence": 4})
    assert imported(tmp_path, f"python {TRAIN} --sp_size 4")[0]["train.batch_size"] == 2
    with pytest.raises(ReeltrainError, match="does not divide"):
        imported(tmp_path, script, ranks=6)


def parallel(shard, keep_gathered=False, offload=False):
    return {"parallel.shard": shard, "parallel.keep_gathered": keep_gathered, "parallel.offload_optimizer": offload}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("MULTI_GPU\nmixed_precision: bf16", {"parallel.shard": "absent", "train.precision": "bf16"}),
        ("DEEPSPEED\ndeepspeed_config: {zero_stage: 2}\nmixed_precision: 'no'", parallel(8, True)),
        ("DEEPSPEED\ndeepspeed_config: {zero_stage: 3, offload_optimizer_device: cpu}", parallel(8, offload=True)),
        ("DEEPSPEED\ndeepspeed_config: {zero_stage: 1, gradient_accumulation_steps: 4}", {"train.batch_size": 96}),
        ("FSDP\nfsdp_config: {fsdp_sharding_strategy: SHARD_GRAD_OP}", parallel(8, True)),
        ("FSDP\nfsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD}", parallel(4)),
        ("FSDP\nfsdp_config: {fsdp_reshard_after_forward: true, fsdp_offload_params: true}", parallel(8, offload=True)),
        ("MULTI_GPU\ndynamo_config: {dynamo_backend: INDUCTOR}", {"train.compile": True}),
    ],
)
def test_accelerate_configs(tmp_path, config, expected):
    (tmp_path / "a.yaml").write_text(f"num_processes: 8\nnum_machines: 2\ndistributed_type: {config}")
    recipe, _ = imported(tmp_path, f"accelerate launch --config_file a.yaml {TRAIN}")
    assert_has(recipe, {"train.batch_size": 48} | expected)


@pytest.mark.parametrize(
    "command",
    [
        "accelerate launch --num_processes 4 --use_deepspeed --deepspeed_config_file conf/Zero.json {}",
        "accelerate launch --num_processes 4 --config_file /their/machine/conf/a.yaml {}",
        "deepspeed --num_gpus 4 {} --deepspeed --deepspeed_config conf/Zero.json",
        "torchrun --nproc_per_node 4 {} --deepspeed=conf/Zero.json",
    ],
)
def test_deepspeed_configs(tmp_path, command):
    (tmp_path / "conf").mkdir()
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    config = {"zero_optimization": zero, "gradient_clipping": 0.5, "bf16": {"enabled": True}}
    (tmp_path / "conf/Zero.json").write_text(json.dumps(config, indent="\t"), encoding="utf-8-sig")
    (tmp_path / "conf/a.yaml").write_text(
        "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: Zero.json}"
    )
    recipe, notes = imported(tmp_path, command.format(TRAIN))
    assert_has(recipe, parallel(4, offload=True) | {"optimizer.clip_norm": 0.5, "train.precision": "bf16"})
    assert "clipped at DeepSpeed's 0.5" in notes
    assert "not a known setting" not in notes


@pytest.mark.parametrize(
    ("config", "note"),
    [
        ("distributed_type: MEGATRON_LM", "megatron_lm has no counterpart"),
        ("num_processes: 2\ndeepspeed_config: {zero_stage: 3}", "distributed_type is not DEEPSPEED"),
        ("num_processes: 2\nmixed_precision: fp8", "fp8 is left out"),
        ('{"zero_optimization": {"stage": "two"}}', "stage is two, which is not a number"),
        ('{"bf16": {"enabled": true}, "optimizer": {"type": "Adam"}}', "own optimizer settings are left out"),
    ],
)
def test_what_a_config_cannot_carry_over_is_noted(tmp_path, config, note):
    (tmp_path / "config").write_text(config)
    recipe, notes = imported(tmp_path, f"accelerate launch {TRAIN}", launch_config=tmp_path / "config")
    assert "parallel.shard" not in recipe
    assert note in notes


def test_a_config_can_be_given_apart(tmp_path):
    (tmp_path / "a.yaml").write_text("distributed_type: DEEPSPEED\nnum_processes: 4")
    script = f"accelerate launch --config_file lost.yaml {TRAIN}"
    assert "lost.yaml is not found" in imported(tmp_path, script)[1]
    assert_has(imported(tmp_path, script, launch_config=tmp_path / "a.yaml")[0], parallel(4, True))


def test_an_optimizer_that_cannot_be_sharded_is_kept(tmp_path):
    recipe, notes = imported(tmp_path, f"accelerate launch --use_deepspeed {EASYANIMATE} --use_came", ranks=2)
    assert_has(recipe, {"optimizer.name": "came", "parallel.shard": "absent"})
    assert "not with came" in notes
