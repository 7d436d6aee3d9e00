# uv sync --extra offline && uv pip install 'minari[create,hdf5]'
# python examples/control/record_pendulum.py
# rltrain train examples/control/bc_pendulum.yaml
env: {id: "gymnasium:Pendulum-v1"}
algorithm: {name: bc}
data: {train: "minari:data/pendulum/swing-v0"}
