- name: Ask whether this host can enforce
  ansible.builtin.command: agent-guard doctor --json
  register: agent_guard_doctor
  check_mode: false
  changed_when: false
  failed_when: agent_guard_doctor.stdout is falsy
