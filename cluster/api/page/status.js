// Names and model output reach the page only through `append` and `textContent`, so they stay text.

const REFRESH_MS = 2000;
const MOST_SHOWN = 24; // names in one list
const MOST_TOKENS = 128;

const $ = (id) => document.getElementById(id);
const chosen = new Set();
let names = [];
let asking = new AbortController();

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const row = (...cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
const bar = (value, max) => element("progress", { value, max, title: `${Math.round((100 * value) / max)}%` });

function listed(all) {
  const more = all.length - MOST_SHOWN;
  return all.slice(0, MOST_SHOWN).join(", ") + (more > 0 ? ` and ${more} more` : "");
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("key").value}` };
  const response = await fetch(path, { headers, ...options });
  if (response.status === 401) $("lock").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function showCluster(cluster) {
  const controller = cluster.controller ? "" : " · the controller does not answer";
  $("summary").textContent = `${cluster.model} · ${cluster.adapter_count} adapters${controller}`;
  $("replicas").replaceChildren(
    ...cluster.replicas.map(({ id, state, ranks, running, waiting, pages, adapters }) =>
      row(id, state, ranks.length, running, waiting, bar(pages.kv + pages.adapters, pages.all), listed(adapters)),
    ),
  );
  const traffic = Object.entries(cluster.traffic).sort(([, one], [, other]) => other - one);
  const homes = new Map(Object.entries(cluster.placement));
  $("traffic").replaceChildren(
    ...traffic.map(([name, rate]) => row(name, rate.toFixed(2), bar(rate, traffic[0][1]), listed(homes.get(name) ?? []))),
  );
}

function showModels() {
  const wanted = $("filter").value.toLowerCase();
  const found = names.filter((name) => name.toLowerCase().includes(wanted)).slice(0, MOST_SHOWN);
  $("models").replaceChildren(
    ...[...new Set([...found, ...chosen])].map((name) => {
      const onchange = ({ target }) => (target.checked ? chosen.add(name) : chosen.delete(name));
      return element("label", {}, element("input", { type: "checkbox", checked: chosen.has(name), onchange }), " ", name);
    }),
  );
}

async function refresh() {
  try {
    const cluster = await (await call("v1/cluster")).json();
    showCluster(cluster);
    $("summary").className = "";
    if (names.length !== cluster.adapter_count + 1) await fetchModels();
  } catch (error) {
    Object.assign($("summary"), { className: "failed", textContent: error.message });
  }
  setTimeout(refresh, REFRESH_MS);
}

async function fetchModels() {
  const isFirst = !names.length;
  names = (await (await call("v1/models")).json()).data.map((card) => card.id);
  if (isFirst) names.slice(0, 4).forEach((name) => chosen.add(name));
  for (const name of chosen) if (!names.includes(name)) chosen.delete(name);
  showModels();
}

async function ask(model, content, signal) {
  const text = element("p", {});
  const card = element("article", { ariaBusy: "true" }, element("h3", {}, model), text);
  $("answers").append(card);
  const body = { model, messages: [{ role: "user", content }], max_tokens: MOST_TOKENS, temperature: 0, stream: true };
  try {
    const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", part; !(part = await reader.read()).done; ) {
      const events = (rest + part.value).split("\n\n");
      rest = events.pop();
      for (const event of events.filter((event) => event !== "data: [DONE]")) {
        const { choices, error } = JSON.parse(event.slice("data: ".length));
        if (error) throw new Error(error.message);
        text.append(choices[0].delta.content);
      }
    }
  } catch (error) {
    card.append(element("p", { className: "failed" }, error.message));
  }
  card.ariaBusy = "false";
}

$("filter").oninput = showModels;
$("filter").onfocus = () => fetchModels().catch(() => {}); // `refresh` reports why
$("compare").onsubmit = (event) => {
  event.preventDefault();
  asking.abort();
  asking = new AbortController();
  $("answers").replaceChildren();
  for (const model of chosen) ask(model, $("prompt").value, asking.signal);
};
refresh();
