// Written by `agent-guard hook openclaw --install`.
//
// The plugin leaves a command's text alone, so OpenClaw's allowlist and approvals judge what the
// model wrote. It names the session in a variable, which the shell shim beside this file reads.

import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { basename, dirname, join } from "node:path";

/**
 * The part of OpenClaw's plugin API that is used here.
 * @typedef {{ agentId?: string, sessionKey?: string }} Context
 * @typedef {{ content: { type: string, text?: string }[] }} ToolResult
 * @typedef {{ toolName: string, result: ToolResult }} ResultEvent
 * @typedef {(event: { host: string }, context: Context) => Promise<Record<string, string>>} EnvHook
 * @typedef {(event: ResultEvent, context: Context) => Promise<{ result: ToolResult } | undefined>} Middleware
 * @typedef {object} Api
 * @property {{ warn(message: string): void }} logger
 * @property {(name: "resolve_exec_env", hook: EnvHook) => void} on
 * @property {(middleware: Middleware, options: { runtimes: string[] }) => void} registerAgentToolResultMiddleware
 */

// The installer fills this in. OpenClaw may load a copy of this file from elsewhere.
const SHIMS = "";
const HOOK_TIMEOUT_MS = 10_000;

/**
 * @param {Context} context
 * @returns {string} a key of the form `agent:ID:…`, which a global session lacks
 */
function sessionKey({ agentId = "main", sessionKey = "main" }) {
  return sessionKey.startsWith("agent:") ? sessionKey : `agent:${agentId}:${sessionKey}`;
}

/**
 * Makes the gateway start its shell through a shim of the same name.
 * @returns {void}
 */
function interposeShell() {
  const shell = process.env.SHELL ?? "";
  if (dirname(shell) === SHIMS) return;
  // OpenClaw itself runs bash for fish, and sh for an account without a shell.
  const fallback = basename(shell) === "fish" && existsSync("/bin/bash") ? "/bin/bash" : "/bin/sh";
  const real = /^(fish|false|nologin|)$/.test(basename(shell)) ? fallback : shell;
  process.env.AGENT_GUARD_SHELL = real;
  process.env.SHELL = join(SHIMS, /^(bash|zsh)$/.test(basename(real)) ? basename(real) : "sh");
}

/**
 * Sends an event to `agent-guard hook`. A failure is logged, and never fails the tool.
 * @param {Api} api
 * @param {"PreToolUse" | "PostToolUse"} event
 * @param {Context} context
 * @returns {Promise<string | undefined>} text for the model
 */
async function callHook(api, event, context) {
  const input = { hook_event_name: event, session_id: sessionKey(context), tool_name: "Bash" };
  try {
    /** @type {string} */
    const output = await new Promise((resolve, reject) => {
      const hook = join(SHIMS, "hook");
      const child = execFile(hook, { timeout: HOOK_TIMEOUT_MS }, (error, stdout) =>
        error ? reject(error) : resolve(stdout),
      );
      // A hook that ends without reading is reported through its status.
      child.stdin?.on("error", () => {}).end(JSON.stringify(input));
    });
    return output ? JSON.parse(output).hookSpecificOutput.additionalContext : undefined;
  } catch (error) {
    api.logger.warn(`agent-guard: ${error}`);
    return undefined;
  }
}

export default {
  id: "agent-guard",
  name: "agent-guard",

  /**
   * @param {Api} api
   * @returns {void}
   */
  register(api) {
    api.on("resolve_exec_env", async ({ host }, context) => {
      /** @type {Record<string, string>} */
      const variables = {};
      // A container or another machine is outside this guard.
      if (host === "gateway") {
        interposeShell();
        await callHook(api, "PreToolUse", context);
        variables.AGENT_GUARD_SESSION = sessionKey(context);
      }
      return variables;
    });

    api.registerAgentToolResultMiddleware(
      async ({ toolName, result }, context) => {
        if (toolName !== "exec" && toolName !== "process") return undefined;
        const text = await callHook(api, "PostToolUse", context);
        if (!text) return undefined;
        return { result: { ...result, content: [...result.content, { type: "text", text }] } };
      },
      { runtimes: ["openclaw"] },
    );
  },
};
