- name: Install the package
  ansible.builtin.import_tasks: install.yml

- name: Set up the host
  # A dry run on a new host has no agent-guard to ask.
  when: not (ansible_check_mode and agent_guard_installing)
  block:
    - name: Make sure that the kernel can enforce
      ansible.builtin.import_tasks: kernel.yml

    - name: Check the policies and put them in force
      agent_guard_files:
        config: "{{ lookup('ansible.builtin.template', 'config.toml.j2') }}"
        policies: "{{ dict(agent_guard_policies | map('basename') | zip(agent_guard_policy_texts)) }}"
        ceiling: >-
          {{ lookup('ansible.builtin.file', agent_guard_ceiling, rstrip=false) if agent_guard_ceiling else omit }}
        rollback: "{{ agent_guard_rollback }}"
        activate: "{{ agent_guard_can_enforce }}"
      vars:
        agent_guard_policy_texts: "{{ query('ansible.builtin.file', *agent_guard_policies, rstrip=false) }}"

    - name: Examine a host that had a fault again
      ansible.builtin.include_tasks: doctor.yml
      when: agent_guard_report.status == 'failed'

    - name: Stop if the new files didn't cure it
      ansible.builtin.fail:
        msg: "{{ agent_guard_report.checks | rejectattr('ok') }}"
      when: agent_guard_report.status == 'failed'

    - name: Set up shims
      ansible.builtin.import_tasks: shims.yml
      # Until the reboot, a shim would only keep people's agents from starting.
      when: agent_guard_can_enforce
