- name: List the shims
  ansible.builtin.command: agent-guard shims list --json
  register: agent_guard_shim_list
  check_mode: false
  changed_when: false

- name: Remove the shims that are no longer wanted
  ansible.builtin.command:
    argv: "{{ ['agent-guard', 'shims', 'remove'] + agent_guard_unwanted }}"
  vars:
    agent_guard_unwanted: >-
      {{ agent_guard_shim_list.stdout | from_json | map(attribute='program') | difference(agent_guard_shims) }}
  when: agent_guard_unwanted is truthy
  changed_when: true

- name: Install the shims
  ansible.builtin.command:
    argv: "{{ ['agent-guard', 'shims', 'install'] + agent_guard_shim_options + agent_guard_shims }}"
  register: agent_guard_shim_install
  when: agent_guard_shims is truthy
  changed_when: "'installed ' in agent_guard_shim_install.stdout"
