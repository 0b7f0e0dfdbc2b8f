# Packs the files that deploy/stage laid out. Build it with `cargo xtask package`.

# The program is stripped already, and may be for another architecture.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none

Name: agent-guard
Version: %{guard_version}
Release: %{guard_release}
Summary: Kernel-enforced capability policies for AI agents
License: MIT OR Apache-2.0
Requires: util-linux

%description
agent-guard limits which files, programs and network addresses an AI agent and
every process that it starts can use. eBPF programs enforce the policy in the
kernel, and each denial is logged with the agent and the rule.

%install
cp -a %{staged}/. %{buildroot}
mkdir %{buildroot}/etc/agent-guard/policies
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%post
# Without systemd, the services run as nobody.
if command -v systemd-sysusers >/dev/null; then systemd-sysusers agent-guard.conf; fi
if [ "$1" = 1 ]; then systemctl --quiet enable agent-guard.socket agent-guard.service || true; fi
[ -d /run/systemd/system ] || exit 0
systemctl daemon-reload
systemctl reset-failed agent-guard.socket agent-guard.service 2>/dev/null || true
# An upgrade only restarts the daemon: the pinned programs enforce until the new ones take over.
systemctl --quiet is-enabled agent-guard.service && restart=restart || restart=try-restart
systemctl "$restart" agent-guard.service ||
    echo "agent-guard is installed but didn't start. For the reason, run: agent-guard doctor" >&2

%preun
[ "$1" = 0 ] || exit 0
systemctl --quiet disable --now agent-guard.socket agent-guard.service || true
/usr/lib/agent-guard/before-removal

%postun
[ "$1" = 0 ] || exit 0
rm -rf /run/agent-guard
if [ -d /run/systemd/system ]; then systemctl daemon-reload || true; fi

%files
%dir /etc/agent-guard
%dir /etc/agent-guard/policies
%config(noreplace) /etc/agent-guard/config.toml
/usr/bin/agent-guard
/usr/lib/agent-guard
/usr/lib/systemd/system/agent-guard.*
/usr/lib/sysusers.d/agent-guard.conf
/usr/share/agent-guard
/usr/share/bash-completion/completions/agent-guard
/usr/share/fish/vendor_completions.d/agent-guard.fish
/usr/share/zsh/site-functions/_agent-guard
%doc /usr/share/doc/agent-guard
%doc /usr/share/man/man1/*
