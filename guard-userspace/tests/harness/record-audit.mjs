// Records what OpenClaw's own audit says about generated configurations.
//
//   npm install --ignore-scripts --prefix DIR openclaw@2026.9.6        (needs Node 24)
//   unshare -rn node record-audit.mjs DIR/node_modules/openclaw > audit.jsonl
//
// Starting the CLI takes seconds for each configuration, so this calls the function behind
// `openclaw security audit`. Its exec checks aren't exported; a load hook exports them.

import { mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { registerHooks } from "node:module";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const CASES = 400;

let seed = 1;
const random = () => (seed = (seed * 48271) % 2147483647) / 2147483647;
const pick = (items) => items[Math.floor(random() * items.length)];
const maybe = (chance, make) => (random() < chance ? make() : undefined);
const some = (items, most) => Array.from({ length: random() * (most + 1) }, () => pick(items));
const oneOf = (chance, ...items) => maybe(chance, () => pick(items));

const NAMES = `exec Bash process read write WRITE edit apply_patch apply-patch group:fs
  group:runtime group:web group:openclaw * e* *it *_* w*t* web_fetch message`.split(/\s+/);
const DENIALS = [["write", "edit", "apply_patch"], ["group:fs"], ["write", "edit"], ["*it*", "a*"]];
const PROGRAMS = `python3 Python3.12 node20 /usr/bin/ruby sh bash busybox sed awk find xargs make
  jq rg git cut perl5.36 php-8 lua5.4 R r2 pypy3 node.exe /opt/**/python* deno gdb`.split(/\s+/);

const lists = () => ({
  allow: maybe(0.25, () => [...some(NAMES, 2), ...some(["exec"], 1)]),
  alsoAllow: maybe(0.2, () => some([...NAMES, "exec", "exec", "exec"], 2)),
  deny: maybe(0.5, () => (random() < 0.7 ? pick(DENIALS) : some(NAMES, 3))),
});

const exec = () => ({
  host: oneOf(0.6, "auto", "sandbox", "gateway", "node"),
  ...(random() < 0.5
    ? { mode: oneOf(0.8, "deny", "allowlist", "ask", "auto", "full") }
    : { security: oneOf(0.8, "deny", "allowlist", "full") }),
  strictInlineEval: oneOf(0.3, true, false),
  safeBins: maybe(0.3, () => some(PROGRAMS, 3)),
  safeBinProfiles: maybe(0.2, () => ({ [pick(PROGRAMS)]: {}, python3: {}, sh: {} })),
});

const tools = () => ({
  profile: oneOf(0.3, "minimal", "coding", "messaging", "full"),
  ...lists(),
  sandbox: maybe(0.15, () => ({ tools: lists() })),
  exec: maybe(0.6, exec),
});

const sandbox = () => ({
  mode: oneOf(0.8, "off", "non-main", "all", "all"),
  workspaceAccess: oneOf(0.6, "none", "ro", "rw"),
});

function configuration() {
  const list = [...new Set(some(["main", "ops", "docs"], 3))].map((id) => ({
    id,
    default: oneOf(0.25, true),
    sandbox: maybe(0.3, sandbox),
    tools: maybe(0.7, tools),
  }));
  const entries = Object.fromEntries(list.map(({ id, ...agent }) => [id, agent]));
  return {
    tools: tools(),
    agents: {
      defaults: maybe(0.4, () => ({ sandbox: sandbox() })),
      ...(list.length > 0 ? pick([{ list }, { entries }]) : {}),
    },
    channels: maybe(0.2, () => ({ telegram: { dmPolicy: pick(["open", "pairing"]) } })),
  };
}

function approvals() {
  const agent = () => ({
    autoAllowSkills: oneOf(0.3, true, false),
    allowlist: some(PROGRAMS, 2).map((pattern) => ({ pattern })),
  });
  return {
    version: 1,
    defaults: maybe(0.2, () => ({ autoAllowSkills: pick([true, false]) })),
    agents: Object.fromEntries(some(["main", "ops", "*"], 2).map((id) => [id, agent()])),
  };
}

/** The keys that a finding's prose is about, spelled as agent-guard reports them. */
function keys({ checkId, detail }, config) {
  const all = (expression) => [...detail.matchAll(expression)].map((match) => match[1]);
  const listed = config.agents.list?.map(({ id }) => id) ?? Object.keys(config.agents.entries ?? {});
  const toKey = (id) => (listed.includes(id) ? `agents.entries.${id}.tools` : "tools");
  const named = () => all(/for: ([^.]*)\./g)[0].split(", ").map(toKey);
  return {
    fs_tools_disabled_but_exec_enabled: () => all(/^- (\S+): runtime/gm),
    security_full_configured: named,
    auto_allow_skills_enabled: () => all(/^- (\S+)\.autoAllowSkills/gm),
    allowlist_interpreter_without_strict_inline_eval: () => all(/^- (\S+)\.allowlist:/gm),
    safe_bins_interpreter_unprofiled: () => all(/^- (\S+)\.exec\.safeBins:/gm),
    host_sandbox_no_sandbox_defaults: () => ["tools"],
    host_sandbox_no_sandbox_agents: named,
  }[checkId.replace("tools.exec.", "")]?.();
}

const dist = join(process.argv[2], "dist");
const audit = readdirSync(dist)
  .filter((name) => name.startsWith("audit-"))
  .map((name) => pathToFileURL(join(dist, name)))
  .find((url) => readFileSync(url, "utf8").includes("function collectExecRuntimeFindings"));
registerHooks({
  load(url, context, next) {
    if (url !== audit.href) return next(url, context);
    // The approvals come from a database; hand over the generated ones in its place.
    const source = readFileSync(audit, "utf8").replace("loadExecApprovals();", "arguments[1];");
    const exported = `${source}\nexport { collectExecRuntimeFindings };`;
    return { format: "module", source: exported, shortCircuit: true };
  },
});
process.env.OPENCLAW_STATE_DIR = mkdtempSync(join(tmpdir(), "record-audit-"));
const { collectExecRuntimeFindings } = await import(audit.href);

for (let i = 0; i < CASES; i++) {
  const input = JSON.parse(JSON.stringify({ config: configuration(), approvals: approvals() }));
  const findings = collectExecRuntimeFindings(input.config, input.approvals).flatMap((finding) =>
    (keys(finding, input.config) ?? []).map(
      (key) => `${finding.severity} ${finding.checkId.replace("tools.exec.", "")} ${key}`,
    ),
  );
  console.log(JSON.stringify({ ...input, findings: [...new Set(findings)].sort() }));
}
rmSync(process.env.OPENCLAW_STATE_DIR, { recursive: true });
