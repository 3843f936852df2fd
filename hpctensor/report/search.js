"use strict";
const index = JSON.parse(document.getElementById("index").textContent);
const box = document.getElementById("search");
const outcome = document.getElementById("outcome");
const lines = [...document.querySelectorAll("tr[data-component]")];
const hint = outcome.textContent;
const MOST_SHOWN = 3;

const plain = text => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/\s+/g, " ").trim();
const isLetter = character => /[\p{L}\p{N}]/u.test(character ?? "");

// Only the closest kind of match counts, so that "item 1" does not find "item 10", nor 12 every day of December.
function closeness(label, query) {
  if (label === query && /^[\d.-]+$/.test(query)) return 3;
  let best = 0;
  for (let at = label.indexOf(query); at >= 0; at = label.indexOf(query, at + 1))
    best = Math.max(best, isLetter(label[at - 1]) || isLetter(label[at + query.length]) ? 1 : 2);
  return best;
}

// From components' numbers to the labels that they use.
function find(query) {
  const hits = new Map();
  let closest = 1;
  for (const entry of index) {
    entry.plain ??= entry.labels.map(plain);
    entry.plain.forEach((label, row) => {
      const own = closeness(label, query);
      if (own < closest) return;
      if (own > closest) hits.clear();
      closest = own;
      const uses = entry.uses[row];
      for (let n = 0; n < uses.length; n += 2) {
        if (!hits.has(uses[n])) hits.set(uses[n], []);
        hits.get(uses[n]).push({ mode: entry.mode, label: entry.labels[row], part: uses[n + 1] });
      }
    });
  }
  return hits;
}

function inWords(hits) {
  const best = hits.sort((a, b) => b.part - a.part).slice(0, MOST_SHOWN);
  const words = best.map(hit => `${hit.part || "under 1"}% of ${hit.mode} ${hit.label}`);
  return [...words, ...(hits.length > MOST_SHOWN ? [`${hits.length - MOST_SHOWN} more`] : [])].join("; ");
}

function search() {
  const query = plain(box.value);
  const hits = query ? find(query) : new Map();
  const strength = line => (hits.get(+line.dataset.component) ?? []).reduce((most, hit) => Math.max(most, hit.part), 0);
  for (const [place, line] of [...lines].sort((a, b) => strength(b) - strength(a)).entries()) {
    const own = hits.get(+line.dataset.component);
    const card = document.getElementById(`component-${line.dataset.component}`);
    const isNamed = plain(line.querySelector(".given")?.textContent ?? "").includes(query);
    line.hidden = !own && !isNamed;
    line.querySelector(".found")?.remove();
    if (own) Object.assign(line.insertCell(), { className: "found", textContent: inWords(own) });
    line.parentNode.append(line);
    if (card) {
      card.hidden = line.hidden;
      card.style.order = place;
    }
  }
  const count = lines.filter(line => !line.hidden).length;
  const partial = index.filter(entry => entry.labels.length < entry.rows);
  const limits = partial.map(entry => ` Only the ${entry.labels.length.toLocaleString("en")} largest rows of ${entry.mode} are searched.`);
  outcome.textContent = !query ? hint : count ? `${count} of ${lines.length} components` : `No component uses it.${limits.join("")}`;
  document.body.classList.toggle("searching", Boolean(query));
}

box.hidden = false;
box.addEventListener("input", search);
