// The running agents and their subagents.

import { session } from "./daemon.js";
import { counted, facts, find, list, make, say } from "./view.js";

/** @import {Scope} from "./daemon.js" */

/** @param {number} seconds */
function timeLeft(seconds) {
  return seconds < 120 ? counted(seconds, "second") : counted(Math.floor(seconds / 60), "minute");
}

/** What keeps an agent from being guarded as usual. @param {Scope} scope */
function warning({ mode, override_seconds, frozen }) {
  if (frozen) return `Frozen: ${frozen}`;
  if (mode === "override")
    return `Not enforced: under override for another ${timeLeft(override_seconds ?? 0)}`;
  return mode === "audit" ? "Not enforced: audit mode" : "";
}

/** @param {HTMLElement} parent @returns {(scopes: Scope[]) => void} */
function scopes(parent) {
  const key = (/** @type {Scope} */ scope) =>
    scope.cgroup ?? `${scope.id} ${scope.type} ${scope.policy}`;
  return list(parent, key, ({ id }) => {
    const [details, notice, below] = [make("span", "faint"), make("p", "deny"), make("ul", "")];
    const showBelow = scopes(below);
    /** @param {Scope} scope */
    const update = (scope) => {
      const { user, type, policy, workspace, processes } = scope;
      say(
        details,
        facts(
          session.uid === 0 && user,
          type,
          policy,
          workspace,
          counted(processes, "process", "processes"),
        ),
      );
      say(notice, warning(scope));
      showBelow(scope.subagents);
    };
    return [make("li", "", make("strong", "", id), " ", details, notice, below), update];
  });
}

export const showAgents = scopes(find("#agents"));
