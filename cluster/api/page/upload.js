// The dialog that uploads an adapter and shows the server's verdict.

import { Latest, adapterPath, call, explain } from "./api.js";
import { $, render } from "./dom.js";
import { counted, shortDigest, size, sum } from "./format.js";
import { poll } from "./poll.js";
import { onReset, seesAllTenants, state, tenantFor } from "./state.js";
import { message } from "./widgets.js";

const request = new Latest();
let tenant = null; // the tenant header of the upload
let isSending = false;

const report = (...messages) => render($("upload-verdict"), messages);

/** Opens the dialog, for a new version of `card` if one is given. An upload in progress stays. */
export function showUpload(card) {
  if (!isSending) {
    tenant = card ? tenantFor(card) : state.tenant;
    const kind = !tenant && (seesAllTenants() || state.tenant) ? "a shared adapter" : "an adapter";
    render($("upload-title"), `Upload ${kind}${tenant ? ` for ${tenant}` : ""}`);
    $("upload-form").reset();
    $("upload-name").value = card?.name ?? "";
    $("upload-replace").checked = Boolean(card);
    report();
  }
  $("upload").showModal();
}

function setSending(value) {
  isSending = value;
  $("send-upload").ariaDisabled = String(value);
  $("cancel-upload").hidden = !value;
}

function accepted({ name, digest, bytes, notices }) {
  return [
    message("good", "Accepted.", `${name} now serves version ${shortDigest(digest)}, of ${size(bytes)}.`),
    notices.length > 0 && message("warn", "Notices", ...notices),
  ];
}

async function send() {
  const [signal, files, body] = [request.start(), [...$("upload-files").files], new FormData()];
  for (const file of files) body.append("file", file);
  setSending(true);
  report(message("plain", `Sending and checking ${counted(files.length, "file")}, ${size(sum(files.map((file) => file.size)))}…`));
  try {
    const path = `${adapterPath($("upload-name").value.trim())}?replace=${$("upload-replace").checked}`;
    report(accepted(await call(path, { method: "PUT", body, signal, tenant })));
  } catch (error) {
    if (signal.aborted) return;
    report(message("bad", error.status ? "Refused." : "The upload did not finish.", explain(error)));
  }
  setSending(false);
  if (!$("upload").open) $("upload").showModal(); // it was closed during the upload, and the verdict must be seen
  poll();
}

function cancel(...messages) {
  request.abort();
  setSending(false);
  report(messages);
}

$("open-upload").onclick = () => showUpload();
$("cancel-upload").onclick = () => cancel(message("plain", "Cancelled.", "If all files had arrived, the adapter may still be added."));
$("upload-form").onsubmit = (event) => {
  event.preventDefault();
  if (!isSending) send();
};
onReset(() => {
  cancel();
  $("upload-form").reset();
  $("upload").close();
});
