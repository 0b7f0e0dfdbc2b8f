- name: Examine the host
  ansible.builtin.import_tasks: doctor.yml

- name: Turn on the BPF security module
  ansible.builtin.include_tasks: lsm.yml
  when: agent_guard_report.status == 'needs_reboot'

# Other faults may lie in the files that this role is about to replace.
- name: Stop at a kernel that can never enforce
  ansible.builtin.fail:
    msg: "{{ agent_guard_report.checks | rejectattr('ok') }}"
  when: agent_guard_report.status in ['unsupported', 'needs_root']
