- name: Copy the package file
  ansible.builtin.copy:
    src: "{{ agent_guard_deb }}"
    dest: /var/cache/agent-guard.deb
    mode: "0644"
  register: agent_guard_copied
  when: agent_guard_deb is truthy

- name: Install agent-guard
  ansible.builtin.apt:
    deb: "{{ '/var/cache/agent-guard.deb' if agent_guard_deb else omit }}"
    name: "{{ omit if agent_guard_deb else agent_guard_package }}"
    allow_downgrade: true
  register: agent_guard_apt
  when: not (ansible_check_mode and agent_guard_copied is changed)
