// The service's page. The only HTML that it inserts is host_answer.jinja, which is escaped.
const get = (id) => document.getElementById(id);
const make = (tag, values) => Object.assign(document.createElement(tag), values);
let file = null;
let asked = null; // the form behind the answer that is shown
let spent = false; // whether the fields are still those of the last image
let latest = 0; // an answer that a later question has overtaken is dropped

function tell(text, look = "warning") {
  get("result").replaceChildren(make("p", { textContent: text, className: `notice ${look}` }));
}

async function call(path, options = {}) {
  const token = get("token").value.trim().replace(/[^!-~]/g, "?");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The service cannot be reached, or the file cannot be read.");
  });
  get("login").hidden = response.status !== 401;
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({ detail: `Error ${response.status}.` }));
  throw new Error(refusal.detail);
}

async function describe() {
  const about = await (await call("health")).json();
  get("case").hidden = false;
  get("synthetic").hidden = !about.synthetic;
  get("limit").textContent = about.max_mb;
  get("about").textContent = `Learned from ${about.sites.join(", ")}.` +
    (about.outdated ? " A newer model could not be opened." : "");
  const box = get("fields");
  const typed = new FormData(get("case"));
  if (String([...typed.keys()]) !== String(about.fields)) {
    const labels = about.fields.map((name) => {
      const label = make("label", { textContent: name });
      label.append(make("input", { name }));
      return label;
    });
    box.replaceChildren(...labels, box.lastElementChild);
  }
  box.hidden = !about.fields.length;
}

async function send(form, path) {
  const mine = ++latest;
  try {
    const html = await (await call(path, { method: "POST", body: form })).text();
    if (mine !== latest) return;
    asked = form;
    get("result").innerHTML = html;
  } catch (error) {
    if (mine === latest) tell(`No answer. ${error.message}`);
  }
  await describe().catch(() => {});
}

function ask() {
  const form = new FormData(get("case"));
  if (file) form.set("image", file);
  spent = Boolean(file);
  tell("Working…", "");
  send(form, "answer");
}

// Another image is another patient, so the fields of the last one go.
function take(files) {
  if (!files.length) return;
  if (spent) get("case").reset();
  get("file").value = "";
  const limit = Number(get("limit").textContent || Infinity);
  file = files.length === 1 && files[0].size <= limit * 1e6 ? files[0] : null;
  if (file) return ask();
  latest++;
  tell(files.length > 1 ? "Drop one image at a time." : `The file is larger than ${limit} MB.`);
}

function start() {
  get("result").replaceChildren();
  describe().catch((error) => {
    if (get("login").hidden || get("token").value) tell(error.message);
  });
}

const on = (target, name, act) => target.addEventListener(name, (event) => {
  event.preventDefault();
  act(event);
});
on(get("login"), "submit", start);
on(get("case"), "submit", ask);
on(get("fields"), "input", () => (spent = false));
on(get("file"), "change", (event) => take([...event.target.files]));
on(get("result"), "click", ({ target }) => {
  if (target.id !== "explain") return;
  Object.assign(target, { disabled: true, textContent: "Working. This takes some seconds…" });
  send(asked, "answer?explain=true");
});
on(window, "dragover", () => {});
on(window, "drop", (event) => take([...event.dataTransfer.files]));
start();
