#!/usr/bin/env bash
# Trains on several nodes, and requeues itself until the run has finished. From a checkout on a shared file system:
#
#   uv sync && sbatch examples/slurm/train.sbatch examples/slurm/config.yaml run.dir=runs/gsm8k
#
#SBATCH --job-name=rltrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Only this script gets the warning, so Ray stays up for the save. Allow for an update and a checkpoint.
#SBATCH --signal=B:USR1@900
set -euo pipefail
source .venv/bin/activate

# Ray runs whatever it is sent. Every node gets this job's own token, through the environment.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
step=(srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")
# Asked of another node, since many systems resolve their own name to a loopback address.
host=$("${step[@]}" --nodelist="${nodes[-1]}" getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 {print $1}')
port=$((20000 + SLURM_JOB_ID % 10000))
start=(ray start --block --num-cpus "$SLURM_CPUS_PER_TASK")

"${step[@]}" --nodelist="${nodes[0]}" \
  "${start[@]}" --head --node-ip-address "$host" --port "$port" --include-dashboard=false &
for node in "${nodes[@]:1}"; do
  "${step[@]}" --nodelist="$node" "${start[@]}" --address "$host:$port" &
done

timeout 600 python - "$host:$port" "${#nodes[@]}" <<'PYTHON' || { echo "Ray did not start on every node." >&2; exit 1; }
import sys, time, ray
while True:
    try:
        ray.init(address=sys.argv[1], logging_level="ERROR")
        break
    except ConnectionError:
        time.sleep(2)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(2)
PYTHON

python -m rltrain.main_ppo "$@" "cluster.address=$host:$port" &
trainer=$!
trap 'kill -USR1 $trainer' USR1
# A trapped signal ends `wait` early, so it is repeated until the trainer has gone.
while kill -0 "$trainer" 2> /dev/null; do wait "$trainer" || true; done
status=0
wait "$trainer" || status=$?

if ((status == 138)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
