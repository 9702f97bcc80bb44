"use strict";
const $ = (id) => document.getElementById(id);
const { id, saveAs, header, rows, valueColumn, classes, checks, given } = JSON.parse($("content").textContent);
const [YES, NO, SKIPPED, OPEN] = "yns.";
const STORE = `softexposure-review-${id}`;
const REACH = 4; // checks to either side in the strip
const UNDO_STEPS = 1000;
const FINISHED = checks.length; // the position after the last check

checks.forEach((check, at) => {
  classes[check.group].first ??= at;
  classes[check.group].end = at + 1;
});

// The answers, with a letter for each check. `saved` is what the last saved file holds.
let state = { answers: given, saved: given, history: [], at: given.includes(OPEN) ? given.indexOf(OPEN) : 0 };
let isStored = true;

function restore() {
  try {
    const stored = JSON.parse(localStorage.getItem(STORE));
    if (stored?.answers?.length === checks.length) state = stored;
  } catch {
    cannotStore();
  }
}

function commit() {
  try {
    localStorage.setItem(STORE, JSON.stringify(state));
  } catch {
    cannotStore();
  }
  render();
}

function cannotStore() {
  isStored = false;
  warn("This browser will not keep your answers. Save them before you close the tab.");
}

function warn(message) {
  $("warning").textContent = message;
  $("warning").hidden = false;
}

const count = (letters, letter) => letters.split(letter).length - 1;
const hasUnsaved = () => state.answers.replaceAll(SKIPPED, OPEN) !== state.saved.replaceAll(SKIPPED, OPEN);

function setAnswer(at, letter) {
  state.answers = state.answers.slice(0, at) + letter + state.answers.slice(at + 1);
}

/** The first check from `start` on with one of `letters`, going round the end. */
function nextWith(letters, start) {
  for (let step = 0; step < checks.length; step++) {
    const at = (start + step) % checks.length;
    if (letters.includes(state.answers[at])) return at;
  }
  return FINISHED;
}

function answer(letter) {
  const { at } = state;
  if (at === FINISHED || !source(checks[at].picture)) return; // Nobody answers for a picture that is not there.
  if ($("large").open && $("lens").shown !== checks[at].picture) return $("large").close(); // It is an example.
  const before = state.answers[at];
  state.history = [...state.history.slice(1 - UNDO_STEPS), [at, before]];
  setAnswer(at, letter);
  let next = nextWith(OPEN, at + 1);
  if (next === FINISHED && before === SKIPPED) { // on a second pass, which ends at the last check
    const skipped = state.answers.indexOf(SKIPPED, at + 1);
    if (skipped >= 0) next = skipped;
  }
  go(next);
}

function undo() {
  if (!state.history.length) return;
  const [at, before] = state.history.pop();
  setAnswer(at, before);
  go(at);
}

function go(at) {
  state.at = Math.max(0, Math.min(at, state.answers.includes(OPEN) ? FINISHED - 1 : FINISHED));
  $("large").close();
  commit();
}

function goToClass(group) {
  if (!classes[group]) return;
  const { first, end } = classes[group];
  go(first + Math.max(0, state.answers.slice(first, end).indexOf(OPEN)));
}

const currentGroup = () => checks[state.at]?.group ?? classes.length;

function save() {
  const table = rows.map((row) => [...row]);
  checks.forEach((check, at) => {
    const value = { [YES]: "1", [NO]: "0" }[state.answers[at]] ?? (given[at] === OPEN ? null : "");
    if (value !== null) for (const row of check.rows) table[row][valueColumn] = value;
  });
  const quoted = (cell) => (/[",;\t\r\n]|^ /.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const lines = [header, ...table].map((row) => row.map(quoted).join(",") + "\n");
  const href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
  element("a", { href, download: saveAs }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  state.saved = state.answers;
  commit();
}

// Pictures. They follow this script in the file, so at first some have not been read yet.

const encoded = $("pictures").getElementsByTagName("i");
let awaitsPicture = false;

function source(number) {
  const webp = encoded[number]?.dataset.webp;
  awaitsPicture ||= !webp;
  return webp && `data:image/webp;base64,${webp}`;
}

/** Each picture gets a new element, so that an old one never lingers beside a new question. */
function showPicture(holder, number, alt = "") {
  if (holder.shown === number) return;
  const src = source(number);
  holder.replaceChildren(src ? element("img", { src, alt, decoding: "sync", draggable: false }) : "…");
  holder.shown = src ? number : undefined;
}

function watchPictures() {
  if (awaitsPicture) render();
  if (document.readyState === "loading") setTimeout(watchPictures, 30);
  else if (!$("end")) warn("This file is cut short, and lacks some pictures. Ask for it again; your answers are kept.");
}

let magnification = 1;

function enlarge(number) {
  if (number === undefined) return;
  showPicture($("lens"), number);
  $("lens").style.transformOrigin = "";
  magnify(1 / magnification);
  $("large").showModal();
}

function magnify(factor) {
  magnification = Math.max(1, Math.min(magnification * factor, 8));
  $("lens").style.transform = `scale(${magnification})`;
}

function toggleLarge() {
  if ($("large").open) $("large").close();
  else enlarge(checks[state.at]?.picture);
}

// Drawing. Only the current check and its neighbours are on the page, however many there are.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const classButtons = classes.map(({ name }, group) =>
  element("button", { title: name, onclick: () => goToClass(group) }, element("span", {}, name), element("small")));
const stripButtons = Array.from({ length: 2 * REACH + 1 }, (_, slot) =>
  element("button", { tabIndex: -1, onclick: () => go(state.at + slot - REACH) }));
let shownGroup;

function render() {
  awaitsPicture = false;
  const check = checks[state.at];
  renderProgress();
  if (shownGroup !== currentGroup()) renderClass(currentGroup());
  classes[shownGroup]?.examples.forEach((number, at) => showPicture($("examples").children[at], number, "Example"));
  $("finished").hidden = Boolean(check);
  for (const part of ["asking", "stage", "caption"]) $(part).hidden = !check;
  for (const [button, letter] of [["yes", YES], ["no", NO], ["skip", SKIPPED]]) {
    $(button).ariaPressed = state.answers[state.at] === letter;
    $(button).disabled = !check;
  }
  $("enlarge").disabled = !check;
  $("undo").disabled = !state.history.length;
  if (check) {
    const { first, end } = classes[check.group];
    showPicture($("stage"), check.picture, check.image);
    $("stage").dataset.answer = state.answers[state.at];
    setText($("place"), `${state.at - first + 1} of ${end - first} · ${check.image}`);
    setText($("hint"), check.hint);
  }
  stripButtons.forEach((button, slot) => {
    const at = state.at + slot - REACH;
    button.disabled = !checks[at] || (Boolean(check) && at > state.at && checks[at].group !== check.group);
    if (button.disabled) return;
    button.title = `${classes[checks[at].group].name}: ${checks[at].image}`;
    button.classList.toggle("other", Boolean(check) && checks[at].group !== check.group);
    button.ariaCurrent = at === state.at;
    button.dataset.answer = state.answers[at];
    showPicture(button, checks[at].picture);
  });
}

function renderProgress() {
  const [yes, no, skipped] = [YES, NO, SKIPPED].map((letter) => count(state.answers, letter));
  Object.assign($("bar"), { max: checks.length, value: yes + no + skipped });
  setText($("progress"), `${yes + no} of ${checks.length} answered` + (skipped ? `, ${skipped} skipped` : ""));
  setText($("totals"), `${yes} yes, ${no} no, ${skipped} skipped`);
  setText($("unsaved"), hasUnsaved() ? "Not yet saved to a file" : "");
  $("revisit").hidden = !skipped;
  classes.forEach(({ first, end }, group) => {
    const open = count(state.answers.slice(first, end), OPEN);
    setText(classButtons[group].lastChild, `${end - first - open}/${end - first}`);
    classButtons[group].classList.toggle("done", !open);
  });
}

function renderClass(group) {
  const { name = "", description = "", examples = [] } = classes[group] ?? {};
  classButtons[shownGroup]?.removeAttribute("aria-current");
  classButtons[group]?.setAttribute("aria-current", "true");
  classButtons[group]?.scrollIntoView({ block: "nearest", inline: "nearest" });
  setText($("name"), name);
  setText($("description"), description);
  setText($("examples-title"), name && (examples.length ? `Known examples of ${name}` : "No examples to show"));
  $("examples").replaceChildren(...examples.map((number) => element("button", { onclick: () => enlarge(number) })));
  // Someone who answers fast must notice that the question has changed.
  if (shownGroup !== undefined) $("name").animate({ background: ["#fbbf24", "#fbbf24", "#dbeafe"] }, 1500);
  shownGroup = group;
}

// Keys and buttons.

const ACTIONS = {
  yes: () => answer(YES),
  no: () => answer(NO),
  skip: () => answer(SKIPPED),
  undo,
  save,
  enlarge: toggleLarge,
  stage: toggleLarge,
  "save-last": save,
  revisit: () => go(nextWith(SKIPPED, 0)),
  large: () => $("large").close(),
};
const KEYS = { y: ACTIONS.yes, 1: ACTIONS.yes, n: ACTIONS.no, 0: ACTIONS.no, s: ACTIONS.skip, u: undo, backspace: undo, e: toggleLarge };
const CONTROL_KEYS = { s: save, z: undo };
// Only these repeat while held. A key that sticks must not answer a row of checks.
const MOVES = {
  arrowleft: () => go(state.at - 1),
  arrowright: () => go(state.at + 1),
  arrowup: () => goToClass(currentGroup() - 1),
  arrowdown: () => goToClass(currentGroup() + 1),
  "+": () => magnify(1.25),
  "=": () => magnify(1.25),
  "-": () => magnify(0.8),
};

addEventListener("keydown", (event) => {
  // On a keyboard without Latin letters, the key's place counts.
  const key = (/^[ -~]+$/.test(event.key) ? event.key : event.code.replace(/^(Key|Digit)/, "")).toLowerCase();
  const action = event.ctrlKey || event.metaKey ? CONTROL_KEYS[key] : (KEYS[key] ?? MOVES[key]);
  if (!action || event.altKey) return;
  event.preventDefault();
  if (!event.repeat || key in MOVES) action();
});
for (const [part, action] of Object.entries(ACTIONS)) $(part).onclick = action;
$("large").onwheel = (event) => {
  event.preventDefault();
  magnify(event.deltaY < 0 ? 1.15 : 1 / 1.15);
};
$("large").onpointermove = (event) => {
  $("lens").style.transformOrigin = `${event.clientX}px ${event.clientY}px`;
};
addEventListener("storage", (event) => { // The same page is open in another tab.
  if (event.key !== STORE) return;
  restore();
  render();
});
addEventListener("beforeunload", (event) => {
  if (!isStored && hasUnsaved()) event.preventDefault();
});

$("classes").append(...classButtons);
$("strip").append(...stripButtons);
restore();
render();
watchPictures();
