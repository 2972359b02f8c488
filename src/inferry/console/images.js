// Shows images. The server reads formats that a browser does not, such as TIFF, and converts those for the page.

import { convertImage } from "./api.js";
import { el } from "./dom.js";
import { readHash } from "./location.js";

/** Return an image element. If the image cannot be shown at all, a note takes the element's place. */
export function imageView(blob, alt, urls, model = readHash().model) {
  const image = el("img", { src: urls.lend(blob), alt });
  const giveUp = () => image.replaceWith(el("span", { class: "hint" }, "No preview"));
  image.onerror = () => {
    image.onerror = giveUp;
    image.hidden = true;
    image.onload = () => (image.hidden = false);
    convertImage(model, blob).then((png) => (image.src = urls.lend(png)), giveUp);
  };
  return image;
}
