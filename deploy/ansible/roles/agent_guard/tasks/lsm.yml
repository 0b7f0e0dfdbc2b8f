- name: Add bpf to the kernel's lsm= list
  ansible.builtin.command: /usr/lib/agent-guard/enable-bpf-lsm
  register: agent_guard_lsm
  changed_when: agent_guard_lsm.stdout_lines[-1] == 'changed'

- name: Reboot
  ansible.builtin.reboot:
  when: agent_guard_reboot | bool

- name: Examine the host again
  ansible.builtin.include_tasks: doctor.yml
  when: agent_guard_reboot | bool

- name: Say that the host needs a reboot
  ansible.builtin.debug:
    msg: Nothing is guarded here until the host boots with bpf in lsm=. Run this role again then.
  when: not agent_guard_can_enforce
  # If a reboot didn't help, the boot loader ignores GRUB's settings.
  failed_when: agent_guard_reboot | bool and not ansible_check_mode
