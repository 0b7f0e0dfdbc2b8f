argument_specs:
  main:
    short_description: Install agent-guard and roll out its policies
    options:
      agent_guard_deb:
        type: str
        description: A package file on the control node. If empty, agent_guard_package is installed.
      agent_guard_package:
        type: str
        description: The package to take from the host's APT sources, as NAME or NAME=VERSION.
      agent_guard_policies:
        type: list
        elements: str
        description: Policy files on the control node. They replace /etc/agent-guard/policies/*.toml.
      agent_guard_ceiling:
        type: str
        description: A policy file on the control node that no agent can exceed. If empty, there is none.
      agent_guard_metrics:
        type: str
        description: The address of /metrics, or "off".
      agent_guard_extra_config:
        type: str
        description: TOML to append to config.toml. Every user can read that file.
      agent_guard_shims:
        type: list
        elements: str
        description: The programs that start guarded when typed. Other shims are removed.
      agent_guard_shim_options:
        type: list
        elements: str
        description: Options for `agent-guard shims install`, such as --audit.
      agent_guard_require:
        type: list
        elements: str
        description: The harnesses, by name, and the paths that start only under an enforced policy.
      agent_guard_require_mode:
        type: str
        choices: [enforce, audit]
        description: With audit, they start all the same, and leave an event.
      agent_guard_reboot:
        type: bool
        description: Whether to reboot a host whose kernel needs bpf added to lsm=.
      agent_guard_rollback:
        type: bool
        description: Go back to the policies and settings that the last change replaced.
