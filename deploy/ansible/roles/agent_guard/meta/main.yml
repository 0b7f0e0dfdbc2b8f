galaxy_info:
  role_name: agent_guard
  namespace: agent_guard
  author: The agent-guard developers
  description: Install agent-guard and roll out its policies
  license: MIT OR Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: Debian
      versions: [bookworm]
    - name: Ubuntu
      versions: [noble]
dependencies: []
