# ansible-playbook -i INVENTORY site.yml -e agent_guard_deb=/path/to/agent-guard.deb
- name: Guard the agents on development hosts
  hosts: all
  become: true
  gather_facts: false
  # One host first, and a failure stops the rest.
  serial: "{{ agent_guard_batches | default([1, '10%', '100%']) }}"
  max_fail_percentage: 0
  roles:
    - agent_guard
