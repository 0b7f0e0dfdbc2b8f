agent_guard_installing: "{{ agent_guard_copied is changed or agent_guard_apt is changed }}"
agent_guard_report: "{{ agent_guard_doctor.stdout | from_json }}"
agent_guard_can_enforce: "{{ agent_guard_report.status != 'needs_reboot' }}"
