# meta/argument_specs.yml describes each of these.
agent_guard_deb: ""
agent_guard_package: agent-guard
agent_guard_policies: "{{ query('ansible.builtin.fileglob', playbook_dir ~ '/policies/*.toml') }}"
agent_guard_ceiling: ""
agent_guard_metrics: 127.0.0.1:9477
agent_guard_extra_config: ""
agent_guard_shims: []
agent_guard_shim_options: []
agent_guard_require: []
agent_guard_require_mode: enforce
agent_guard_reboot: false
agent_guard_rollback: false
