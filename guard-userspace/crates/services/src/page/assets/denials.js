// What each agent and subagent was blocked from, from the daemon's log.

import { Refusal, call, send, session, userName } from "./daemon.js";
import { button, clock, counted, explain, facts, find, list, make, say, steadily } from "./view.js";

/**
 * @typedef {{id: string, time: string, verdict: string, op: string, target: string, count: number,
 *   cause: string, reference: ?string, allow?: string, advice?: string, request?: string,
 *   needs_root?: boolean, approval: ?string}} Row
 * @typedef {{id: string, name: string, type: ?string, uid: number, workspace: ?string,
 *   count: number, distinct: number, dropped: number, rows: Row[]}} Actor
 */

/** The first call reads the whole log. */
const PATIENCE_MS = 60_000;
const [MORE_ROWS, MOST_ROWS, MORE_ACTORS] = [50, 500, 20];
const VERDICTS = new Map([
  ["ask", "asked"],
  ["deny", "denied"],
  ["would_deny", "let through in audit mode"],
]);

const search = /** @type {HTMLInputElement} */ (find("#search"));
const op = /** @type {HTMLSelectElement} */ (find("#op"));
/** @type {{actors?: number, rows: Record<string, number>}} */
const wanted = { rows: {} };

/** The filter of the last reply, and whether that of the one before was the same. */
let [filter, isSameFilter] = ["", true];

/** Newer denials don't push out what the person is about to click. @param {HTMLElement} element */
function isInUse(element) {
  return isSameFilter && element.matches(":hover, :focus-within");
}

/** The latest go to the top, unless the person is at work in the list. */
function maySort() {
  return !find("#denials").matches(":hover, :focus-within");
}

/** @param {Row} row @returns {[HTMLElement, (row: Row) => void]} */
function createRow({ id, op, target, allow }) {
  const [verdict, details, advice, status] = [
    make("span", ""),
    make("span", "faint"),
    make("p", ""),
    make("p", ""),
  ];
  const text = make(
    "div",
    "",
    make("code", "target", `${op} ${target}`),
    make("p", "", verdict, details),
    advice,
    status,
  );
  const allowing = button("Allow", "allow", status, () => send("allow", { id }));
  /** @param {Row} row */
  const update = (row) => {
    say(
      verdict,
      `${VERDICTS.get(row.verdict)}${row.count > 1 ? ` ${counted(row.count, "time")}` : ""}`,
      row.verdict,
    );
    say(details, ` · ${facts(clock(row.time), row.cause)}`);
    // An approval is listed a moment before the kernel has it, and the click returns after that.
    const isAllowed = Boolean(row.approval) && allowing.ariaDisabled !== "true";
    const isOffered = Boolean(allow) && (!row.needs_root || session.uid === 0);
    allowing.hidden = !isOffered || isAllowed;
    // A command with a secret in it is offered as a wider pattern.
    const wider = op === "command" && allow?.endsWith(" *") && `Allow covers ${allow}`;
    const lasts = `Allow lasts until you revoke it${op === "read" ? ", and shows any token there" : ""}`;
    if (isAllowed) explain(advice, "Allowed now, for this agent in this workspace.", "allow");
    else if (isOffered) explain(advice, facts(wider, lasts), "faint");
    else explain(advice, facts(row.advice, row.reference), "faint");
  };
  return [make("li", "row", text, allowing), update];
}

/** @param {Actor} actor @returns {[HTMLElement, (actor: Actor) => void]} */
function createActor({ id, name }) {
  const [details, rows, older, more] = [
    make("span", "faint"),
    make("ul", ""),
    make("p", "faint"),
    make("button", "link"),
  ];
  const showRows = list(rows, (/** @type {Row} */ row) => row.id, createRow, isInUse, maySort);
  more.addEventListener("click", () => {
    wanted.rows[id] = rows.children.length + MORE_ROWS;
    refreshDenials();
  });
  /** @param {Actor} actor */
  const update = (actor) => {
    const { type, uid, workspace, count, distinct, dropped } = actor;
    say(details, facts(type, userName(uid), workspace, counted(count, "denial")));
    showRows(actor.rows);
    const [hidden, isFull] = [distinct - actor.rows.length, actor.rows.length >= MOST_ROWS];
    more.hidden = !hidden || isFull;
    say(more, `Show more: ${actor.rows.length} of ${distinct.toLocaleString()} are listed`);
    say(
      older,
      facts(
        hidden > 0 && isFull && `Filter to find the other ${hidden}`,
        dropped > 0 && `${counted(dropped, "older denial")}: see agent-guard events`,
      ),
    );
  };
  return [
    make("article", "", make("p", "", make("strong", "", name), " ", details), rows, more, older),
    update,
  ];
}

const showActors = list(
  find("#denials"),
  (/** @type {Actor} */ actor) => actor.id,
  createActor,
  isInUse,
  maySort,
);
const moreActors = make("button", "link");
moreActors.hidden = true;
moreActors.addEventListener("click", () => {
  wanted.actors = find("#denials").children.length + MORE_ACTORS;
  refreshDenials();
});
find("#more").append(moreActors);

/** The calls so far. A reply that a later one has overtaken is dropped. */
let [sent, drawn] = [0, 0];

export async function refreshDenials() {
  const number = ++sent;
  try {
    const query = { search: search.value, op: op.value || null, ...wanted };
    /** @type {{actors: Actor[], matching: number, users?: Record<string, string>}} */
    const { actors, matching, users } = await call("denials", PATIENCE_MS, query);
    if (number < drawn) return;
    drawn = number;
    isSameFilter = filter === (filter = `${query.op} ${query.search}`);
    session.users = users ?? {};
    steadily(() => {
      find("#denials").dataset.empty =
        query.search || query.op ? "Nothing matches." : "Nothing has been blocked.";
      say(find("#stale"), "");
      showActors(actors);
      moreActors.hidden = matching === actors.length;
      say(moreActors, `Show more: ${actors.length} of ${matching} agents and subagents are listed`);
    });
  } catch (error) {
    say(
      find("#stale"),
      `This list is not up to date: ${error instanceof Refusal ? error.message : "no reply came"}.`,
    );
  }
}

search.addEventListener("input", refreshDenials);
op.addEventListener("change", refreshDenials);
