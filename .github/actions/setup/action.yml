name: Set up uv
description: Installs uv on a hosted runner, makes room for the environment, and lets the sandbox run.
runs:
  using: composite
  steps:
    - name: Make room for 11 GB of packages
      if: runner.os == 'Linux' && runner.environment == 'github-hosted'
      shell: bash
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
    - name: Install bubblewrap
      if: runner.os == 'Linux' && runner.environment == 'github-hosted'
      shell: bash
      # Ubuntu 24.04 takes from unprivileged programs the user namespaces that it needs.
      run: |
        .ci/apt-install bwrap bubblewrap
        sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
    - uses: astral-sh/setup-uv@20cfd1bf945f4377ade1205e4dbc17946fc9a30d # v10.0.1
      with:
        version: 0.13.15
        # The packages would not fit into a repository's cache.
        enable-cache: false
