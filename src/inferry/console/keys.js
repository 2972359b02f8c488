// Asks for the API key and the admin key. The page keeps one key, since the admin key also serves as an API key.

import { fetchState, key } from "./api.js";
import { byId, onSubmit, setText } from "./dom.js";

export function watchKeyForms(refresh) {
  onSubmit(byId("login"), () => {
    key.set(takeValue(byId("key")));
    refresh();
  });
  onSubmit(byId("admin-form"), async () => {
    const token = takeValue(byId("admin-key"));
    const state = await fetchState({ limit: 0 }, token).catch((error) => error);
    if (!state.is_admin) {
      const isRefused = !(state instanceof Error) || state.status === 401;
      setText(byId("admin-refusal"), isRefused ? "That is not the admin key." : "The server does not answer.");
      return;
    }
    key.set(token);
    byId("admin").close();
    await refresh();
    byId("name").focus();
  });
  byId("unlock").onclick = () => {
    setText(byId("admin-refusal"), "");
    byId("admin").showModal();
  };
  byId("admin-cancel").onclick = () => byId("admin").close();
  byId("forget").onclick = () => {
    key.forget();
    location.reload();
  };
}

export function offerKeys(state) {
  byId("unlock").hidden = !state.is_managed || state.is_admin;
  byId("forget").hidden = !key.get();
}

/** This is called at every poll that the server refuses, so it must leave a half-typed key and the focus alone. */
export function askForKey(wasAsking) {
  const wasRefused = Boolean(key.get());
  key.forget();
  byId("unlock").hidden = byId("forget").hidden = true;
  if (wasAsking && !wasRefused) return;
  setText(byId("refusal"), wasRefused ? "The server refused that key." : "");
  byId("key").focus();
}

function takeValue(input) {
  const value = input.value.trim();
  input.value = "";
  return value;
}
