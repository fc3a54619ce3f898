// The dialog for a chat's system message and sampling. Its fields are named as in the API.

import { byId } from "./dom.js";

const dialog = byId("settings");
const form = byId("settings-form");

byId("cancel-settings").onclick = () => dialog.close();

/** `onSave` gets the new `system` and `sampling`. */
export function editSettings({ system, sampling }, canReason, onSave) {
  const values = { ...sampling, system };
  for (const field of form.querySelectorAll("[name]")) field.value = values[field.name] ?? "";
  form.elements.thinking.parentElement.hidden = !canReason;
  form.onsubmit = () => {
    const { system, thinking, ...numbers } = Object.fromEntries(new FormData(form));
    const sampling = thinking ? { thinking: thinking === "true" } : {};
    for (const [name, text] of Object.entries(numbers)) if (text) sampling[name] = Number(text);
    onSave({ system: system.trim(), sampling });
  };
  dialog.showModal();
}
