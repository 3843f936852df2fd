"use strict";
const box = document.getElementById("search");
const outcome = document.getElementById("outcome");
const lines = [...document.querySelectorAll("tr[data-component]")];
const hint = outcome.textContent;
const MOST_SHOWN = 3;
// Latin letters that Unicode does not split into a plain letter and a mark, and Greek's final sigma.
const FOLDED = { ß: "ss", æ: "ae", œ: "oe", þ: "th", ø: "o", ł: "l", đ: "d", ð: "d", ħ: "h", ı: "i", ŋ: "n", ŧ: "t", ə: "e", ς: "σ" };
let index;

const plain = text => text.normalize("NFKD").toLowerCase().replace(/\p{M}/gu, "")
  .replace(/[^ -~]/g, letter => FOLDED[letter] ?? letter).replace(/\s+/g, " ").trim();
const isLetter = character => /[\p{L}\p{N}]/u.test(character ?? "");
const sum = numbers => numbers.reduce((total, number) => total + number, 0);

function readIndex() {
  return [...document.querySelectorAll("#index details")].map(list => {
    const parts = list.dataset.parts.split(",");
    const texts = [...list.querySelectorAll("li")].map(item => item.textContent);
    return {
      mode: list.dataset.mode,
      rows: +list.dataset.rows,
      sizes: list.dataset.sizes.split(" ").map(Number),
      labels: texts.map((text, row) => ({ text, plain: plain(text), parts: parts[row] })),
    };
  });
}

// Only the closest kind of match counts, so that "item 1" does not find "item 10", nor 12 every day of December.
// A code that follows a name, as in "East Harlem (74)", is as close as the code alone.
function closeness(label, term) {
  if (/^[\d.-]+$/.test(term) && (label === term || label.endsWith(`(${term})`))) return 3;
  let best = 0;
  for (let at = label.indexOf(term); at >= 0; at = label.indexOf(term, at + 1))
    best = Math.max(best, isLetter(label[at - 1]) || isLetter(label[at + term.length]) ? 1 : 2);
  return best;
}

// From components' numbers to their parts of the labels that match.
function hitsOf(term) {
  const hits = new Map();
  let closest = 1;
  for (const entry of index) {
    for (const label of entry.labels) {
      const own = closeness(label.plain, term);
      if (own < closest) continue;
      if (own > closest) hits.clear();
      closest = own;
      const [size, ...parts] = label.parts.split(" ");
      for (const text of parts) {
        const [number, part] = text.split(":").map(digits => parseInt(digits));
        if (!hits.has(number)) hits.set(number, []);
        hits.get(number).push({ entry, label: label.text, part, amount: (size * part) / 100, isUsed: text.endsWith("*") });
      }
    }
  }
  return hits;
}

// The longest runs of the query's words that some label holds, so that "new york delta" is two terms.
function termsOf(words) {
  if (!words.length) return [];
  const holds = term => index.some(entry => entry.labels.some(label => label.plain.includes(term)));
  let count = 1;
  while (count < words.length && holds(words.slice(0, count + 1).join(" "))) count++;
  return [words.slice(0, count).join(" "), ...termsOf(words.slice(count))];
}

// From the numbers of the components that use every term to their hits, and to how much they have of all the terms
// together. A component is a product over modes, so that is its size times the share of it that each term has.
function find(query) {
  index ??= readIndex();
  const terms = termsOf(query.split(" ")).map(hitsOf);
  const candidates = [...terms[0].keys()].filter(number => terms.every(hits => hits.has(number))).map(number => {
    const own = terms.map(hits => hits.get(number));
    const shares = own.map(hits => sum(hits.map(hit => hit.amount / (hit.entry.sizes[number - 1] || 1))));
    const amount = shares.slice(1).reduce((product, share) => product * share, sum(own[0].map(hit => hit.amount)));
    return [number, { terms: own, amount, isUsed: own.every(hits => hits.some(hit => hit.isUsed)) }];
  });
  const most = Math.max(...candidates.map(([, found]) => found.amount));
  return new Map(candidates.filter(([, found]) => found.isUsed || found.amount === most));
}

function inWords(hits) {
  const best = hits.sort((a, b) => b.amount - a.amount).slice(0, MOST_SHOWN);
  const words = best.map(hit => `${hit.part || "under 1"}% of ${hit.entry.mode} ${hit.label}`);
  return [...words, ...(hits.length > MOST_SHOWN ? [`${hits.length - MOST_SHOWN} more`] : [])].join("; ");
}

function search() {
  const query = plain(box.value);
  const hits = query ? find(query) : new Map();
  const strength = line => hits.get(+line.dataset.component)?.amount ?? 0;
  for (const [place, line] of [...lines].sort((a, b) => strength(b) - strength(a)).entries()) {
    const own = hits.get(+line.dataset.component);
    const card = document.getElementById(`component-${line.dataset.component}`);
    const isNamed = plain(line.querySelector(".given")?.textContent ?? "").includes(query);
    line.hidden = !own && !isNamed;
    line.querySelector(".found")?.remove();
    if (own) Object.assign(line.insertCell(), { className: "found", textContent: own.terms.map(inWords).join("; ") });
    line.parentNode.append(line);
    if (card) {
      card.hidden = line.hidden;
      card.style.order = place;
    }
  }
  const count = lines.filter(line => !line.hidden).length;
  const partial = (index ?? []).filter(entry => entry.labels.length < entry.rows);
  const limits = partial.map(entry => ` Only the ${entry.labels.length.toLocaleString("en")} largest rows of ${entry.mode} are searched.`);
  outcome.textContent = !query ? hint : count ? `${count} of ${lines.length} components` : `No component uses it.${limits.join("")}`;
  document.body.classList.toggle("searching", Boolean(query));
}

box.hidden = false;
box.addEventListener("input", search);
