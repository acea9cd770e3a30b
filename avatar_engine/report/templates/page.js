"use strict";
// Everything from the run is put on the page as text, never as markup.
const byId = (id) => document.getElementById(id);
const { cases, trajectories, counts, images } = JSON.parse(byId("data").textContent);
const OUTCOMES = ["fixed", "broken", "mixed", "missed", "right", "unscored"];

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.filter(Boolean));
  return element;
}

for (const each of cases) {
  const own = [each.last, each.positive, each.negative].map((id) => trajectories[id]).filter(Boolean);
  each.query = own[0].query || "(an image)";
  each.words = new Set(each.query.toLowerCase().match(/[\p{L}\p{N}]+/gu));
  const parts = own.flatMap((t) => [t.answer, t.right, ...t.steps.map((s) => s.tool ?? s.thought)]);
  each.text = [each.query, ...parts].join(" ").toLowerCase();
}
cases.sort((a, b) => OUTCOMES.indexOf(a.outcome) - OUTCOMES.indexOf(b.outcome));

function nearest(chosen, side) {
  let best = null, most = -1;
  for (const other of cases.filter((each) => each[side])) {
    const shared = [...chosen.words].filter((word) => other.words.has(word)).length;
    const likeness = shared / (chosen.words.size + other.words.size - shared || 1);
    if (likeness > most) [best, most] = [other, likeness];
  }
  return best;
}

function step(s) {
  if ("part" in s) {
    return make("li", "", make("code", "", `${s.part < 0 ? "" : "+"}${s.part.toFixed(2)} `), s.thought);
  }
  return make("li", "", s.thought && make("p", "", s.thought),
    make("code", "", `${s.tool} ${s.arguments}`), make("pre", s.failed ? "bad" : "", s.observation));
}

function pictures(numbers, alt) {
  const each = (number) => Object.assign(make("img", ""), { src: images[number], alt });
  return numbers && make("div", "pictures", ...numbers.map(each));
}

function panel(className, title, t) {
  if (!t) return make("article", className, make("h3", "", title), make("p", "quiet", "There is none."));
  const facts = [title, t.by, t.score === null ? "" : `score ${+t.score.toFixed(2)}`, `#${t.id}`];
  return make("article", className,
    make("h3", "", facts.filter(Boolean).join(" · ")),
    make("p", "", make("strong", "", t.query)),
    pictures(t.queryImages, "The query's image"),
    make("ol", "", ...t.steps.map(step), t.more && make("li", "quiet", `${t.more} more steps`)),
    pictures(t.seenImages, "An image that the model was shown"),
    make("p", "", make("strong", "", "Answer: "), t.answer || "(none)"),
    pictures(t.answerImages, "The answer's image"),
    t.right && t.score !== 1 && make("p", "", make("strong", "", "Right: "), t.right),
    t.score !== 1 && pictures(t.rightImages, "A right answer's image"),
    t.note && make("p", "quiet", t.note));
}

function show(chosen, button) {
  byId("cases").querySelector("[aria-current]")?.removeAttribute("aria-current");
  button.setAttribute("aria-current", "true");
  const side = (name, title) => chosen[name]
    ? panel(name, title, trajectories[chosen[name]])
    : panel(name, `${title}, on the most similar query`, trajectories[nearest(chosen, name)?.[name]]);
  byId("sides").replaceChildren(...(chosen.positive || chosen.negative
    ? [side("positive", "Success"), side("negative", "Failure")]
    : [panel("", "No score", trajectories[chosen.last])]));
}

function list() {
  const words = byId("words").value.toLowerCase().split(/\s+/);
  const fits = (split, outcome) =>
    [split, ""].includes(byId("split").value) && [outcome, ""].includes(byId("outcome").value);
  const sampled = cases.filter((each) => fits(each.split, each.outcome));
  const found = sampled.filter((each) => words.every((word) => each.text.includes(word)));
  const total = counts.filter((row) => fits(...row)).reduce((sum, row) => sum + row[2], 0);
  const among = sampled.length < total ? `a sample of ${sampled.length} from ` : "";
  const matching = among && found.length === sampled.length ? "" : `${found.length} of `;
  byId("count").textContent = `${matching}${among}${total.toLocaleString("en")} queries`;
  const buttons = found.map((each) => {
    const button = make("button", "", make("span", each.outcome, each.outcome),
      make("span", "quiet", each.split), make("span", "query", each.query));
    button.addEventListener("click", () => show(each, button));
    return button;
  });
  byId("cases").replaceChildren(...buttons);
  if (found.length) show(found[0], buttons[0]);
  else byId("sides").replaceChildren();
}

for (const name of ["split", "outcome"]) {
  for (const value of new Set(cases.map((each) => each[name]))) byId(name).add(new Option(value));
}
for (const name of ["words", "split", "outcome"]) byId(name).addEventListener("input", list);
list();
