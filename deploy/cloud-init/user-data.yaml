#cloud-config
# Installs agent-guard on a new Debian or Ubuntu host, with shims in audit mode.
# Set the package's URL and SHA-256 sum below.
write_files:
  - path: /usr/local/sbin/install-agent-guard
    permissions: "0755"
    content: |
      #!/bin/sh
      set -eu
      url=https://packages.example.com/agent-guard_amd64.deb
      sha256=REPLACE_ME
      deb=/var/cache/agent-guard.deb
      curl --fail --silent --show-error --location --retry 5 --output "$deb" "$url"
      echo "$sha256  $deb" | sha256sum --check
      DEBIAN_FRONTEND=noninteractive apt-get install --yes "$deb"
      if [ "$(/usr/lib/agent-guard/enable-bpf-lsm | tail -n 1)" = changed ]; then
        touch /run/agent-guard.reboot
      else
        agent-guard doctor
      fi
      agent-guard shims install --audit claude codex

runcmd:
  - [/usr/local/sbin/install-agent-guard]

# Only where the kernel had to have bpf added to lsm=.
power_state:
  mode: reboot
  condition: [test, -e, /run/agent-guard.reboot]
